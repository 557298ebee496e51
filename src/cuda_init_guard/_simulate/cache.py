"""Keeps built libraries where only their owner can change them, and knows when one is damaged."""

import grp
import hashlib
import os
import pwd
import stat
from pathlib import Path

from cuda_init_guard._base import SetupError

_ADVICE = "Set XDG_CACHE_HOME to a folder of your own."
_SEAL_SIZE = hashlib.sha256().digest_size


def folder(name: str) -> Path:
    """Makes the folder if need be. Its path has no links, so nobody can point it elsewhere."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if root.startswith("~"):
        raise SetupError(f"there is no home folder to build the simulated GPUs in. {_ADVICE}")
    path = Path(os.path.realpath(os.path.join(root, "cuda-init-guard", name)))
    if special := set(":;$") & set(str(path)):
        raise SetupError(
            f"the loader cannot use {path}: set XDG_CACHE_HOME to a path with no {min(special)!r}"
        )
    for step in (*reversed(path.parents), path):
        if not step.is_dir():
            step.mkdir(0o755, exist_ok=True)
        status = step.lstat()
        # In a sticky folder such as /tmp, others can add entries but cannot replace ours.
        sticky = bool(status.st_mode & stat.S_ISVTX) and step != path
        if not _trusted_owner(status) or (_others_can_write(status) and not sticky):
            raise SetupError(
                f"the simulated GPUs are not kept under {step}, which another user can change. "
                + _ADVICE
            )
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        raise SetupError(f"no library can be loaded from {path}, a noexec mount. {_ADVICE}")
    return path


def seal(library: Path) -> None:
    """Appends a checksum, which the loader ignores. One rename then publishes both."""
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())
    library.chmod(0o755)


def is_intact(library: Path) -> bool:
    try:
        status = library.lstat()
        safe = _trusted_owner(status) and not _others_can_write(status)
        content = library.read_bytes() if safe and stat.S_ISREG(status.st_mode) else b""
    except OSError:
        return False
    return hashlib.sha256(content[:-_SEAL_SIZE]).digest() == content[-_SEAL_SIZE:]


def _trusted_owner(status: os.stat_result) -> bool:
    # Inside a user namespace, root's files have another number.
    return status.st_uid in (os.geteuid(), 0, os.stat("/").st_uid)


def _others_can_write(status: os.stat_result) -> bool:
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(status.st_mode & stat.S_IWOTH or by_group)


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of one, and let it write to the user's folders."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    # Containers often run their other users in root's group.
    return 0 != number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}

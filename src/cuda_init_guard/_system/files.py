"""Reading and writing the files that users keep."""

import codecs
import os
import stat
from contextlib import suppress

from cuda_init_guard._base import SetupError


def decode(path: str, data: bytes) -> str:
    """Accepts what editors and PowerShell write: a byte-order mark, UTF-16, any line ending."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write(path: str, content: str | bytes) -> None:
    """Readers see the old content or the new, never a part."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    is_stream = path.startswith(("/dev/std", "/dev/fd/")) or not os.path.isfile(path)
    if os.path.exists(path) and is_stream:  # A pipe or /dev/stdout must not be replaced.
        append(path, data.decode())
        return
    try:
        _replace(os.path.realpath(path), data)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def append(path: str, text: str) -> None:
    try:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            old = os.stat(path)
            with suppress(OSError, AttributeError):  # As root in a container, or on Windows.
                os.chown(draft, old.st_uid, old.st_gid)
            os.chmod(draft, stat.S_IMODE(old.st_mode))
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)

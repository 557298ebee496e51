"""Places in the user's repository, for formats that attach results to its files."""

import os
from pathlib import Path

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._report import advice, text
from cuda_init_guard._system.frames import USER


def root() -> Path:
    here = Path.cwd()
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or here).resolve()
    checkouts = (folder for folder in (here, *here.parents) if (folder / ".git").exists())
    return next(checkouts, workspace)


def relative(site: Site) -> str | None:
    """None for a file that is not the repository's, such as one in its virtual environment."""
    file = Path(os.path.realpath(site.file))
    if site.origin == USER and os.path.isabs(site.file) and file.is_relative_to(root()):
        return file.relative_to(root()).as_posix()
    return None


def anchor(finding: Finding) -> Site:
    """The user's own line, or failing that the nearest line that is in the repository."""
    candidates = [finding.entry, *reversed(finding.chain), finding.trigger]
    return next((site for site in candidates if site and relative(site)), finding.own_line)


def message(finding: Finding) -> str:
    site = finding.culprit
    package = f" ({site.distribution} {site.version})" if site.distribution else ""
    lines = [
        f"{advice.headline(finding)}: {finding.call} at {site.location}{package}",
        f"Trigger: {finding.trigger.location} {advice.changes(finding)}" if finding.trigger else "",
        f"Harm: {advice.harm(finding)}",
        f"Fix: {advice.fix(finding)}",
    ]
    return "\n".join(text.printable(line.strip()) for line in lines if line)

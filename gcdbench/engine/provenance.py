"""Finds the git commit that this copy of gcdbench comes from."""

import json
import subprocess
from importlib.metadata import distribution
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def package_commit(package: Path = _PACKAGE) -> str:
    """Returns the commit of a checkout or of a `pip install git+...`, and otherwise an empty string.

    It ends in `-dirty` if the package's folder has uncommitted changes.
    """
    if not (package.parent / ".git").exists():
        origin = json.loads(distribution("gcdbench").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id", "")

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=package, capture_output=True, text=True, check=True).stdout.strip()

    try:
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", ".") else "")
    except (OSError, subprocess.CalledProcessError):  # a compute node may have no git
        return ""

"""Which code a run was trained with."""

import functools
import hashlib
import json
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]


@functools.cache  # Files that are edited later do not change what this process runs.
def package_code(package: Path = PACKAGE) -> dict[str, Any]:
    """The commit, where one is known, and a hash of the source, which also tells wheels and edited checkouts apart."""
    source = hashlib.sha256()
    for path in sorted(package.rglob("[!.]*.py")):
        name = path.relative_to(package).as_posix()
        if not name.startswith("configs/"):  # Only a wheel has them here, and a run records its settings anyway.
            source.update(b"\0".join([name.encode(), path.read_bytes().replace(b"\r\n", b"\n"), b""]))
    # A wheel's environment may lie inside the user's own repository, whose commit says nothing about it.
    if _git(package, "ls-files", "__init__.py"):
        commit, modified = _git(package, "rev-parse", "HEAD"), bool(_git(package, "status", "--porcelain", "."))
    else:
        commit, modified = _installed_commit(package), False
    return {"commit": commit, "modified": modified, "source": source.hexdigest()}


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.decode().strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _installed_commit(package: Path) -> str | None:
    """What `pip install git+...` noted."""
    for distribution in metadata.distributions(name="gptjax", path=[str(package.parent)]):
        return json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None

"""Which code is running."""

import json
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from clipsieve.store.artifacts import key_of

PACKAGE = Path(__file__).resolve().parent


def code_tags() -> dict[str, str]:
    """The release, a hash of the source that tells edited copies apart, and the commit where that is known."""
    source = {file.relative_to(PACKAGE).as_posix(): file.read_bytes() for file in PACKAGE.rglob("*.py")}
    tags = {"code.version": metadata.version("clipsieve"), "code.identity": key_of(source)}
    origin = json.loads(metadata.distribution("clipsieve").read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    if origin.get("dir_info", {}).get("editable") and shutil.which("git"):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.run(command, cwd=PACKAGE, capture_output=True, text=True).stdout.strip()
    return tags | ({"code.commit": commit} if commit else {})

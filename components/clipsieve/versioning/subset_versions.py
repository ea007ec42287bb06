"""Versions of a subset. Each is a git tag `NAME@vN` on a commit that holds

subsets/NAME/data.dvc       DVC's pointer to the files
subsets/NAME/record.json    what the subset is, and what it was chosen from
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipsieve.errors import ServiceError, UserError, suggestion
from clipsieve.progress import log
from clipsieve.versioning.dvc_project import Project, dvc_errors
from clipsieve.versioning.git import Git, GitError

RECORD_FORMAT = 1
RECORD_PATH = "subsets/{name}/record.json"
PUSH_ATTEMPTS = 5

Record = dict[str, Any]


@dataclass(frozen=True)
class SubsetVersion:
    name: str
    number: int
    commit: str
    date: str
    record: Record

    @property
    def tag(self) -> str:
        return f"{self.name}@v{self.number}"


def data_path(name: str) -> str:
    return f"subsets/{name}/data"


def list_versions(git: Git, name: str | None = None) -> list[SubsetVersion]:
    """By name, oldest first. Tags of other tools, which have no record, are passed over."""
    versions = []
    for tagged, number, date in _tags(git):
        tag, path = f"{tagged}@v{number}", RECORD_PATH.format(name=tagged)
        if name in (None, tagged) and (text := git.ask("cat-file", "blob", f"refs/tags/{tag}:./{path}")):
            record = json.loads(text)
            if record["format"] > RECORD_FORMAT:
                raise UserError(f"{tag} was made by a newer clipsieve; upgrade")
            commit = git("rev-parse", f"refs/tags/{tag}^{{commit}}")
            versions.append(SubsetVersion(tagged, number, commit, date, record))
    return versions


def find_version(git: Git, reference: str) -> SubsetVersion:
    """`NAME@vN`, or `NAME` for the latest."""
    for version in reversed(list_versions(git, reference.partition("@")[0])):
        if reference in (version.tag, version.name):
            return version
    known = [version.tag for version in list_versions(git)]
    advice = suggestion(reference, known) if known else "it has none"
    raise UserError(f"{git.folder} has no subset {reference} (`git fetch --tags` brings those of others); {advice}")


@contextmanager
def fetched(project: Project, version: SubsetVersion, near: Path | None = None) -> Iterator[Path]:
    """A version's files, in a temporary folder."""
    path = data_path(version.name)
    with tempfile.TemporaryDirectory(prefix=".clipsieve-", dir=near) as side:
        pointer = project.git("cat-file", "blob", f"{version.commit}:./{path}.dvc")
        yield project.fetch(Path(side).resolve(), path, pointer)


def tag_version(project: Project, name: str, pointer: str, record: Record) -> SubsetVersion:
    """The version with this record's identity, which is made if there is none. The data must be stored already."""
    git, git_remote = project.git, project.git_remote
    files = {
        f"{data_path(name)}.dvc": pointer,
        RECORD_PATH.format(name=name): json.dumps({"format": RECORD_FORMAT} | record, indent=2) + "\n",
        f"subsets/{name}/.gitignore": "/data\n",
    }
    with git.lock():
        for _ in range(PUSH_ATTEMPTS):
            if git_remote:
                tags = f"refs/tags/{name}@v*"
                git("fetch", "--no-tags", "--no-prune", "--no-write-fetch-head", "--", git_remote, f"{tags}:{tags}")
            for version in list_versions(git, name):
                if version.record["identity"] == record["identity"]:
                    _push(git, git_remote, version.tag)
                    return version

            latest = max((number for tagged, number, _ in _tags(git) if tagged == name), default=0)
            tag, pairs, pool_pairs = f"{name}@v{latest + 1}", record["pairs"], record["pool"]["pairs"]
            message = f"Version the subset {tag}\n\n{pairs:,} of the pool's {pool_pairs:,} pairs.\n"
            git("tag", "--annotate", "--file=-", tag, git.commit(files, message), stdin=message, env=git.identity())
            try:
                _push(git, git_remote, tag)
            except GitError:
                git("tag", "--delete", tag)  # or it would clash with whatever takes that number at the remote
                if git.ask("ls-remote", "--", git_remote or "", f"refs/tags/{tag}"):
                    continue  # another clone took the number first
                raise
            _advance_branch(project, name, tag)
            return find_version(git, tag)
    raise ServiceError(f"others kept taking the next version of {name} at {git_remote}")


def _tags(git: Git) -> list[tuple[str, int, str]]:
    listing = git("for-each-ref", "--format=%(refname:strip=2) %(creatordate:iso-strict)", "refs/tags")
    return sorted((name, int(number), date) for name, number, date in re.findall(r"(?m)^(\S+)@v(\d+) (.*)$", listing))


def _push(git: Git, git_remote: str | None, tag: str) -> None:
    if git_remote:
        git("push", "--no-follow-tags", "--", git_remote, f"refs/tags/{tag}")


def _advance_branch(project: Project, name: str, tag: str) -> None:
    """Put the version on the current branch, where that disturbs nothing. The tag is whole without it."""
    in_experiment = "DVC_EXP_BASELINE_REV" in os.environ  # DVC files an experiment under the commit that it began on
    if in_experiment or project.git.ask("symbolic-ref", "--quiet", "HEAD") is None:
        return
    try:
        project.git("merge", "--ff-only", "--no-autostash", "--no-overwrite-ignore", "--no-squash", f"refs/tags/{tag}")
        with dvc_errors(f"updating {data_path(name)}"):  # DVC refuses to drop what was never stored
            from dvc.repo import Repo

            with Repo(str(project.root), _wait_for_lock=True) as repository:
                repository.checkout(str(project.root / f"{data_path(name)}.dvc"))
    except ServiceError as error:
        log.warning("version: %s is made, but the working tree does not show it: %s", tag, error)

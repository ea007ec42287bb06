"""Settings of the version stage."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import field_validator

from clipsieve.errors import UserError, redact
from clipsieve.settings.section import StageSection

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.stages.job import Job
    from clipsieve.store.artifacts import Artifact
    from clipsieve.versioning.dvc_project import Project


class Version(StageSection):
    name: str | None = None
    """Versions the subset with DVC, under the git tags `NAME@v1`, `NAME@v2` and so on. Unset: no versioning."""
    repository: Path = Path()
    """A folder in the git and DVC repository that holds the versions. `clipsieve init` makes one."""
    remote: str | None = None
    """The name of the DVC remote that gets the data. Unset: DVC's default remote, if there is one."""
    git_remote: str | None = None
    """A git remote that gets the tag, with the commits that lead to it. Unset: the tag stays in the repository."""

    @field_validator("name")
    @classmethod
    def _fits_in_a_tag_and_a_path(cls, name: str | None) -> str | None:
        if name is not None and (len(name) > 100 or not re.fullmatch(r"[a-zA-Z0-9]+([._-][a-zA-Z0-9]+)*", name)):
            raise ValueError("use up to 100 letters and digits, with single dashes, dots or underscores between them")
        return name

    def project(self) -> "Project":
        from clipsieve.versioning.dvc_project import open_project

        return open_project(self.repository, self.remote)

    def is_on(self, settings: "Settings") -> bool:
        return self.name is not None

    def check(self, job: "Job") -> None:
        git = self.project().git
        if self.git_remote and not re.search("[:/]", self.git_remote) and self.git_remote not in git("remote").split():
            raise UserError(f"{git.folder} has no git remote {self.git_remote}; check version.git_remote")

    def identity(self, job: "Job") -> object:
        project = self.project()
        places = project.root, project.remote_address, self.git_address(project)
        return self.name, places, job.settings.tracking.share_examples

    def git_address(self, project: "Project") -> str:
        """Where the tags can be had."""
        if self.git_remote is None:
            return str(project.root)
        return redact(project.git("ls-remote", "--get-url", "--", self.git_remote))

    def still_holds(self, job: "Job", artifact: "Artifact") -> bool:
        return self.project().git.commit_of(f"refs/tags/{artifact.summary['tag']}") == artifact.summary["commit"]

"""Settings of the version stage."""

import re
from pathlib import Path

from pydantic import field_validator

from clipsieve.settings.section import Section


class Version(Section):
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

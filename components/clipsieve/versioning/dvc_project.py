"""A DVC repository: its configuration, and moving folders to and from its cache and its remote."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from clipsieve.errors import ServiceError, UserError, redact, suggestion
from clipsieve.settings.results import Version
from clipsieve.versioning.git import Git, GitError


@dataclass(frozen=True)
class Project:
    root: Path
    remote: str | None  # the name of the DVC remote that gets the data
    git_remote: str | None  # gets the tags
    config: dict[str, Any]

    @property
    def git(self) -> Git:
        return Git(self.root)

    @property
    def git_address(self) -> str:
        """Where the tags can be had, without any login."""
        return redact(self.git("ls-remote", "--get-url", "--", self.git_remote)) if self.git_remote else str(self.root)

    @property
    def remote_address(self) -> str | None:
        """Where data goes, without any login."""
        if self.remote is None:
            return None
        remote = self.config["remote"][self.remote]
        return redact(" at ".join(remote[key] for key in ("url", "endpointurl") if key in remote))

    def store(self, side: Path, path: str) -> str:
        """Put the folder `side/path` into the cache and push it. Returns the text of its `.dvc` file."""
        with self._side_repository(side) as repository:
            repository.add(str(side / path))
            if self.remote:
                repository.push(str(side / f"{path}.dvc"))
        return (side / f"{path}.dvc").read_text(encoding="utf-8")

    def fetch(self, side: Path, path: str, pointer: str) -> Path:
        """Make `side/path` the folder that a `.dvc` file's text names, from the cache or else from the remote."""
        (file := side / f"{path}.dvc").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(pointer, encoding="utf-8")
        with self._side_repository(side) as repository:
            from dvc.exceptions import CheckoutError

            try:
                repository.checkout(str(file))
            except CheckoutError:
                if self.remote is None:
                    raise UserError(f"{path} is not in DVC's cache; name its remote with `dvc remote add -d`") from None
                repository.pull(str(file), force=True)
        return side / path

    @contextmanager
    def _side_repository(self, side: Path) -> Iterator[Any]:
        """A throwaway repository on the same cache and remote. It needs neither the user's files nor DVC's one lock."""
        (side / ".dvc").mkdir()
        cache = {"dir": str(self.root / ".dvc" / "cache")} | self.config["cache"] | {"type": "reflink,copy"}
        with dvc_errors(f"using {self.remote_address or 'its cache'}"), tempfile.TemporaryDirectory() as site:
            from dvc.repo import Repo

            core = {"no_scm": True, "site_cache_dir": site}
            config = {"core": core, "cache": cache, "remote": self.config["remote"]}
            with Repo(str(side), config=config, remote=self.remote) as repository:
                yield repository


def open_project(settings: Version) -> Project:
    """The DVC repository that `version.repository` lies in."""
    require_dvc()
    folder = settings.repository.expanduser().resolve()
    root = next((above for above in (folder, *folder.parents) if (above / ".dvc").is_dir()), None)
    if root is None or not folder.is_dir():
        raise UserError(f"{folder} is not in a DVC repository; run `clipsieve init` there, or set version.repository")
    try:
        Git(root)("rev-parse", "--show-toplevel")
    except GitError as error:
        raise UserError(f"versioning needs a git repository, but {error}") from None

    from dvc.config import Config, ConfigError

    try:
        config = Config(str(root / ".dvc"))
    except ConfigError as error:
        raise UserError(f"DVC's {error}; mend {root / '.dvc' / 'config'}") from None
    name = (settings.remote or config["core"].get("remote") or "").lower() or None
    if name and name not in config["remote"]:
        advice = suggestion(name, config["remote"]) if config["remote"] else "add it with `dvc remote add`"
        raise UserError(f"{root} has no DVC remote {name}; {advice}")
    return Project(root, name, settings.git_remote, config)


def require_dvc() -> None:
    if find_spec("dvc") is None:
        raise UserError('versioning needs DVC; install the "dvc" extra')


@contextmanager
def dvc_errors(doing: str) -> Iterator[None]:
    """Silence DVC, whose log can show a remote's login, and turn a failure into one line that holds its first cause."""
    import dvc  # noqa: F401  (it sets its loggers up on import)

    caught = BufferingHandler(capacity=10_000)
    caught.setLevel(logging.WARNING)
    for name in ("dvc", "dvc_data", "dvc_objects"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [caught], False
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each storage library under DVC has its own
        causes = [str(first.exc_info[1]) if first.exc_info else first.getMessage() for first in caught.buffer[:1]]
        raise ServiceError(redact(f"DVC failed {doing}: {'; '.join([*causes, str(error)])}")) from None

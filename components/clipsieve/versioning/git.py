"""The few things that are asked of git. None of them touches what the user has staged or edited."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from clipsieve.errors import ServiceError, UserError, redact


class GitError(ServiceError):
    pass


@dataclass(frozen=True)
class Git:
    folder: Path  # anywhere in the working tree; paths are relative to it

    def __call__(self, *arguments: str, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
        if not shutil.which("git"):
            raise UserError("versioning needs git; install it")
        done = subprocess.run(
            ["git", *arguments],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise GitError(redact(f"git {arguments[0]} failed in {self.folder}: {' '.join(done.stderr.split())}"))
        return done.stdout.rstrip("\n")

    def ask(self, *arguments: str) -> str | None:
        """For questions to which git answers no by failing."""
        try:
            return self(*arguments)
        except GitError:
            return None

    def commit_of(self, revision: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")

    def lock(self) -> FileLock:
        return FileLock(self.folder / self("rev-parse", "--git-common-dir") / "clipsieve.lock")

    def commit(self, files: Mapping[str, str], message: str) -> str:
        """A commit of these texts on top of HEAD, made in an index of its own. No branch moves."""
        head, prefix = self.commit_of("HEAD"), self("rev-parse", "--show-prefix")
        with tempfile.TemporaryDirectory() as folder:
            index = {"GIT_INDEX_FILE": f"{folder}/index"}
            self("read-tree", head or "--empty", env=index)
            for path, text in files.items():
                blob = self("hash-object", "-w", "--stdin", stdin=text)
                self("update-index", "--add", "--cacheinfo", f"100644,{blob},{prefix}{path}", env=index)
            tree = self("write-tree", env=index)
        return self("commit-tree", tree, *(("-p", head) if head else ()), stdin=message, env=self.identity())

    def identity(self) -> dict[str, str]:
        """A name for commits where git has none, as in a pod."""
        return {
            f"GIT_{role}_{field}": value
            for role in ("AUTHOR", "COMMITTER")
            if self.ask("var", f"GIT_{role}_IDENT") is None
            for field, value in (("NAME", "clipsieve"), ("EMAIL", "clipsieve@localhost"))
        }

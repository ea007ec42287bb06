"""One lock for the whole workdir: jobs share it, and `clipsieve gc` needs it alone. A killed process holds none."""

import fcntl
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from clipsieve.errors import UserError


def in_use(workdir: Path) -> AbstractContextManager[None]:
    """Waits for a clean-up to end. It may be nested."""
    return _locked(workdir, fcntl.LOCK_SH)


def alone_in(workdir: Path) -> AbstractContextManager[None]:
    return _locked(workdir, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _locked(workdir: Path, mode: int) -> Iterator[None]:
    (workdir / "locks").mkdir(parents=True, exist_ok=True)
    with (workdir / "locks" / "workdir").open("a+") as file:  # NFS wants both read and write access
        try:
            fcntl.flock(file, mode)
        except BlockingIOError:
            raise UserError(f"a job is running in {workdir}, so nothing was deleted; try again when it ends") from None
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked worker has the file too

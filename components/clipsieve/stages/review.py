"""No stage: gathers a finished run for `clipsieve review`. What makes the page fast is stored, and made only once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from clipsieve.errors import UserError, redact
from clipsieve.io.files import is_url, list_files
from clipsieve.progress import log
from clipsieve.readers.decisions import UNSET_FILE, editing_decisions
from clipsieve.review.attention import order_by_worth
from clipsieve.review.edits import Editor
from clipsieve.review.run import ReviewedRun
from clipsieve.review.space import SPACE_FORMAT, Space, write_space
from clipsieve.review.table import TABLE_FORMAT, PairTable, write_table
from clipsieve.settings import Settings
from clipsieve.stages.job import Job
from clipsieve.stages.model import require_same_space
from clipsieve.stages.pairs import finish_selection, pairs_of
from clipsieve.store.artifacts import Store, key_of
from clipsieve.store.in_use import in_use

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder


@contextmanager
def open_review(settings: Settings, reviewer: str) -> Iterator[ReviewedRun]:
    """`clipsieve gc` frees nothing meanwhile."""
    job, pool_path = Job(settings), redact(str(settings.pool.path))
    with in_use(job.store.workdir):
        file, notice = _decisions_file(job)  # first, since no run starts while the file that it names is missing
        finish_selection(job)
        pool = job.before_decisions().features("pool")  # the table has the corrected captions
        domain = job.domain() if job.has_domain else None

        def write(out: Path) -> None:
            log.info("review: gathering the pairs")
            pairs = pairs_of(job)
            write_table(out, pairs, pool_path, *order_by_worth(pairs, pool, domain))

        def make_space(advance: Callable[[int], None]) -> Space:
            store = Store(job.store.workdir)  # a store serves one thread
            key = key_of(SPACE_FORMAT, job.artifact("embed").content, settings.seed)
            return Space(store.make("review_space", key, lambda out: write_space(pool, out, advance)).path, pool)

        # Origins and the pool's own columns can change while the pairs stay the same, so its files count too.
        files = [listed for listed in list_files(str(settings.pool.path)) if listed.path != str(file)]
        table_key = key_of(TABLE_FORMAT, job.key("select"), job.key("score"), files)
        table = PairTable(job.store.make("review_table", table_key, write).path)
        pa.default_memory_pool().release_unused()
        yield ReviewedRun(
            table=table,
            pool=pool,
            domain=domain,
            editor=Editor(file, reviewer),
            selector=settings.select.method,
            pool_path=pool_path,
            notice=notice,
            make_space=make_space,
            load_encoder=cache(partial(_text_encoder, job)),
            has_model=job.embed_needs_model,
        )


def _decisions_file(job: Job) -> tuple[Path, str]:
    """It is made if it is missing. With it, a warning if no run would read it."""
    named = job.settings.select.decisions
    if named and is_url(str(named)):
        raise UserError("the review cannot write to a URL; set select.decisions to a file on this machine")
    file = Path(named).expanduser().resolve() if named else job.store.workdir / UNSET_FILE
    with editing_decisions(file):
        return file, "" if named else f"No run uses your decisions until you set select.decisions to {file}"


def _text_encoder(job: Job) -> "Encoder":
    from clipsieve.models.encoder import Encoder  # open_clip takes seconds to import

    encoder = Encoder(job.model_folder(), job.settings.embed.precision, batch_size=1)
    require_same_space(job, "search by words", lambda: encoder)
    return encoder

"""img2dataset's table of a download: `00000.parquet` beside `00000.tar` or `00000/`, with failed rows too."""

from collections.abc import Iterable

from clipsieve.io.files import File
from clipsieve.io.tables import ParquetTable, as_text
from clipsieve.readers.fields import names_for
from clipsieve.readers.pairs import NOT_DOWNLOADED
from clipsieve.readers.records import Record
from clipsieve.settings.source import Source


def failed_downloads(file: File, names: Iterable[str], source: Source) -> list[Record]:
    """A record for each row whose key is not among the samples' `names`."""
    table = ParquetTable(file)
    key, uid = table.column("key"), table.column(*names_for("uid", source))
    if key is None:
        return []
    present = {name.rpartition("/")[2] for name in names}
    return [
        Record(as_text(row[key]), uid=as_text(row[uid]) if uid else "", problem=NOT_DOWNLOADED)
        for row in table.rows([key, uid or key])
        if as_text(row[key]) not in present
    ]

"""Records whose parts are files of their own, loose or in an archive, as in shards and in folders.

The kinds of part are `image`; `caption` and `label`, which are text; `json`, an object; and `npy`, a vector.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from clipsieve.io.archives import Member, read_members
from clipsieve.io.files import File
from clipsieve.io.limits import MAX_IMAGE_BYTES, MAX_RECORD_BYTES, TOO_LARGE
from clipsieve.io.tables import ParquetTable, as_text, as_texts, plain
from clipsieve.readers.fields import group_in_object, names_for
from clipsieve.readers.labels import as_labels
from clipsieve.readers.pairs import NOT_DOWNLOADED, NOT_TEXT
from clipsieve.readers.records import Record
from clipsieve.readers.splits import names_split, split_in_cell
from clipsieve.settings.inputs import Source

# A batch is read at once, which lets requests to a server overlap.
BATCH_RECORDS, BATCH_BYTES = 32, 2**26


def with_parts(record: Record, parts: Mapping[str, Member | None]) -> Record:
    """Parts past the size limit are dropped here, so that they are never read or hashed."""
    for kind, member in parts.items():
        if member and member.size > (MAX_IMAGE_BYTES if kind == "image" else MAX_RECORD_BYTES):
            record.problem = TOO_LARGE
        elif member:
            record.parts[kind] = member
    return record


def read_parts(records: Sequence[Record], source: Source, *, with_images: bool = True) -> Iterator[Record]:
    """Each record, filled in from its parts. They are copies, so that `records` never holds the images."""
    batches: list[list[Record]] = [[]]
    size = 0
    for record in records:
        if len(batches[-1]) == BATCH_RECORDS or size >= BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(record)
        size += sum(member.size for member in record.parts.values())
    for batch in batches:
        wanted = [[kind for kind in record.parts if with_images or kind != "image"] for record in batch]
        members = [record.parts[kind] for record, kinds in zip(batch, wanted, strict=True) for kind in kinds]
        contents = iter(read_members(members))
        for record, kinds in zip(batch, wanted, strict=True):
            yield _filled(record, {kind: next(contents) for kind in kinds}, source)


def splits_in_json(records: Sequence[Record], source: Source) -> list[str | None]:
    """The split that each one's JSON names, as img2dataset saves a table's `split` column."""
    bare = [with_parts(Record(record.name), {"json": record.parts.get("json")}) for record in records]
    return [record.split for record in read_parts(bare, source)]


def failed_downloads(file: File, names: Iterable[str], source: Source) -> list[Record]:
    """The rows of img2dataset's `00000.parquet` whose keys are not among the `names` in `00000.tar` or `00000/`."""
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


def inline_image(record: Record) -> bytes:
    try:
        return base64.b64decode(record.base64)
    except ValueError:
        return b""


def _filled(listed: Record, contents: dict[str, bytes], source: Source) -> Record:
    record = Record(**vars(listed))
    record.image = inline_image(record) if record.base64 else contents.get("image", b"")
    try:
        if "caption" in contents:
            record.captions = [contents["caption"].decode(source.encoding)]
        if "label" in contents:
            record.labels = as_labels(contents["label"].decode(source.encoding).strip())
    except UnicodeError:
        record.problem = record.problem or NOT_TEXT
    if contents.get("json"):
        try:
            columns = json.loads(contents["json"])
        except (ValueError, RecursionError):
            record.problem = "JSON record is damaged"
            return record
        record.columns = columns if isinstance(columns, dict) else {}
        values = {plain(name): value for name, value in record.columns.items()}
        uid, split, caption, label = (
            next((values[name] for name in map(plain, names_for(field, source)) if name in values), None)
            for field in ("uid", "split", "caption", "label")
        )
        record.name = as_text(record.columns.get("original_id")) or record.name
        if split is None and not source.split_column:
            fields = record.columns.items()
            split = next((it for name, it in fields if isinstance(it, str) and names_split(name, it)), None)
        record.uid, record.split = as_text(uid), split_in_cell(as_text(split))
        record.group = group_in_object(record.columns, source) or record.group
        record.captions = [*record.captions, *as_texts(caption)]
        # Captioned pools have fields such as `category` too, so one counts as the class only if classes are expected.
        if record.labels == [""] or (source.templates and record.labels is None):
            record.labels = as_labels(label)
    if "npy" in contents:
        record.columns = {**record.columns, "npy": contents["npy"]}
    return record

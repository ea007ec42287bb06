"""The usual names of a record's fields, and the rows of a table as records."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from clipsieve.io.tables import Row, Table, as_text, as_texts, image_bytes, image_path, plain
from clipsieve.readers.groups import group_in
from clipsieve.readers.labels import as_labels, flag_in
from clipsieve.readers.pairs import UNCERTAIN
from clipsieve.readers.records import Record
from clipsieve.readers.splits import split_in_cell
from clipsieve.settings.inputs import NO_COLUMN, Source

# In order of preference. Case and spacing do not count. Derived uids rest on this order, so new names go last.
USUAL_NAMES = {
    "image": (
        *("image", "image_path", "file_path", "file_name", "image_file", "image_name", "img", "img_path", "jpg"),
        *("png", "path", "file", "image_index", "image_id", "id"),
    ),
    "caption": ("caption", "text", "captions", "txt", "description", "title"),
    "uid": ("uid",),
    "label": ("label", "labels", "class", "class_name", "category", "finding_labels", "diagnosis"),
    "name": ("id", "image_id", "key"),
    "split": ("split",),
    "group": (  # the widest first: a patient has cases, and a case has lesions or slides
        *("patient_id", "patient", "patient_no", "patient_number", "patient_code", "patient_uid", "pat_id", "mrn"),
        *("subject_id", "participant_id", "person_id", "donor_id", "case_id", "group_id", "lesion_id", "study_id"),
        *("study_instance_uid", "exam_id", "slide_id"),
    ),
}

_HIDDEN = r"(?:anon(?:ymous|ymi[sz]ed)?|deid(?:entified)?|hash(?:ed)?|pseudo|masked|orig(?:inal)?|unique|bcr)?"
_PERSON = r"(?:patient|pat|pt|subject|subj|participant|donor|empi)"
_ID = r"(?:u?u?id|identifier|no|nr|num|number|key|hash|anon|barcode|index|idx)"
_OTHER_PATIENT_NAME = re.compile(rf"{_HIDDEN}(?:{_PERSON}{_ID}|patientname|case(?:submitterid|no|number)){_HIDDEN}")


def chosen_names(field: str, source: Source) -> tuple[str, ...] | None:
    """None unless the settings say which columns hold the field."""
    chosen = getattr(source, f"{field}_column", None)
    if not chosen:
        return None
    return () if chosen == NO_COLUMN else (chosen,) if isinstance(chosen, str) else chosen


def names_for(field: str, source: Source) -> tuple[str, ...]:
    chosen = chosen_names(field, source)
    return USUAL_NAMES[field] if chosen is None else chosen


def named_columns(field: str, table: Table, source: Source, role: str) -> tuple[str, ...]:
    """Those that the settings name, which must exist, or else those with a usual name."""
    if (chosen := chosen_names(field, source)) is not None:
        return tuple(table.require(field, name, setting=f"{role}.{field}_column") for name in chosen)
    if field == "group":
        return tuple(filter(None, map(table.column, group_names(table.columns))))
    return tuple(filter(None, [table.column(*USUAL_NAMES[field])]))


def group_names(names: Iterable[str]) -> list[str]:
    """Those that sound like a patient's id, or a case's, in order of preference."""
    ranks = {name: rank for name in names if (rank := _group_rank(name)) is not None}
    return sorted(ranks, key=lambda name: (ranks[name], plain(name)))


@lru_cache(maxsize=4096)
def _group_rank(name: str) -> float | None:
    """A name such as `deid_patient_id` comes after the usual ones for a person, and before those for less."""
    usual = list(map(plain, USUAL_NAMES["group"]))
    if plain(name) in usual:
        return usual.index(plain(name))
    return usual.index("caseid") - 0.5 if _OTHER_PATIENT_NAME.fullmatch(plain(name)) else None


def group_in_object(fields: Mapping[str, object], source: Source) -> str:
    """Of a JSON object, or of one within it, such as `metadata`."""
    objects = (*(value for value in fields.values() if isinstance(value, dict)), fields)
    values = {plain(name): value for it in objects for name, value in it.items() if not isinstance(value, dict)}
    chosen = chosen_names("group", source)
    return group_in(map(values.get, group_names(values) if chosen is None else map(plain, chosen)), source)


@dataclass(frozen=True)
class SplitColumn:
    name: str
    flags: str | None = None  # the split of the rows that it marks, if it is a column such as `is_test`

    def split(self, row: Row) -> str | None:
        if self.flags is None:
            return split_in_cell(as_text(row[self.name]))
        return self.flags if flag_in(row[self.name]) == 1 else "test" if self.flags == "train" else "train"


@dataclass(frozen=True)
class Columns:
    """As the table spells them."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    flags: tuple[str, ...] = ()  # a column for each label
    uid: str | None = None
    name: str | None = None
    split: SplitColumn | None = None
    groups: tuple[str, ...] = ()
    has_uncertain: bool = False  # whether −1 among the flags means that, and not "absent"
    guessed: bool = False  # whether the captions or the labels stand under no usual name
    rivals: tuple[str, ...] = ()  # others that might have been the captions
    # For a whole file's identity: what was found by its values or by an unusual name. Empty for most tables.
    inferred: str = ""

    @property
    def purposes(self) -> dict[str, tuple[str, ...]]:
        found = {"image": [self.image], "caption": [self.caption], "label": [self.label, *self.flags]}
        found |= {"uid": [self.uid], "split": [self.split.name if self.split else None], "group": [*self.groups]}
        return {purpose: tuple(filter(None, columns)) for purpose, columns in found.items() if any(columns)}

    @property
    def used(self) -> list[str]:
        return [column for columns in (*self.purposes.values(), [self.name]) for column in columns if column]

    @property
    def not_passed_on(self) -> tuple[str | None, ...]:
        """To the table of pairs, which has the first three already, and must not have a patient's id."""
        return self.image, self.caption, self.uid, *self.groups

    def given_name(self, record: Record) -> str:
        return as_text(record.columns[self.name]) if self.name else ""


def row_records(rows: Iterable[Row], columns: Columns, source: Source, table: str, first: int = 1) -> Iterator[Record]:
    """A record's name is the path in its image cell, if that has one. The rows are numbered from `first`."""
    for number, row in enumerate(rows, first):
        cell = row.get(columns.image or "")
        record = Record(
            name=image_path(cell),
            captions=as_texts(row[columns.caption]) if columns.caption else (),
            labels=as_labels(row[columns.label]) if columns.label else None,
            uid=as_text(row[columns.uid]) if columns.uid else "",
            split=columns.split.split(row) if columns.split else None,
            group=group_in(map(row.get, columns.groups), source) if columns.groups else "",
            origin=f"row {number:,} of {table}",
            columns=row,
            image=image_bytes(cell),
        )
        if columns.flags:
            flags = [flag_in(row[column]) for column in columns.flags]
            record.labels = [column for column, flag in zip(columns.flags, flags, strict=True) if flag == 1]
            if not record.labels and columns.has_uncertain and -1 in flags:
                record.problem = UNCERTAIN  # "no finding" would be a wrong caption
        yield record

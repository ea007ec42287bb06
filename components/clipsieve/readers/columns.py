"""Which column of a table holds what: by the settings, by the usual names, and by the values.

A name alone can mislead. `text` may be a question and `id` may name no file, and a split can stand under any heading.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from clipsieve.io.json_layouts import has_image_extension
from clipsieve.io.tables import MissingColumn, Table, as_list, as_texts, image_path, plain
from clipsieve.readers.fields import USUAL_NAMES, Columns, named_columns, names_for
from clipsieve.readers.flag_columns import NUMBER, as_flags, flag_columns, not_only_flags
from clipsieve.readers.labels import CLASS_MARK, class_names_in, flag_in, with_class_names
from clipsieve.readers.masks import MASK_WORDS
from clipsieve.readers.split_columns import split_column
from clipsieve.readers.splits import words_in
from clipsieve.settings.inputs import Source

FindsImages = Callable[[str], bool]  # whether a column's cells name images that exist

IDS = ("image_index", "image_id", "id")
FIGURE_CAPTIONS = ("fig_caption", "figure_caption", "image_caption", "img_caption")
REPORTS = ("report", "raw", "sentences", "findings", "impression", "alt_text", "comment", "sentence")
MORE_LABELS = ("dx", "diagnostic", "finding", "findings", "pathology", "disease", "category_name", "target", "level")
IMAGE_WORDS = frozenset(("id", "uid", "name", "code", "hash", "image", "images", "img", "file", "path"))
# Columns of 0 and 1 that describe the patient or the file, and no finding.
NOT_FINDINGS = frozenset(("sex", "gender", "male", "female", "frontal", "lateral", "id", "index", "unnamed", "valid"))
NOT_FINDINGS |= {"train", "test", "val", "age", "fold", "split"}
MOST_NAMED = 16

_QUESTION = re.compile(r"<image>|\?\s*$")
_CALLED_LABEL = re.compile(r"\b(labels?|class|diagnosis)( (name|id|text|\d+))?$")
_WORD = re.compile(r"[\u3040-\u9fff]{2}|[^\W\d]\w*(?:\W*\s|\W*$)")  # Chinese and Japanese have no spaces


def known_names(source: Source) -> list[str]:
    """They tell a header from a title above it."""
    return [name for field in USUAL_NAMES for name in names_for(field, source)]


def columns_of_pairs(table: Table, source: Source, role: str, finds_images: FindsImages) -> Columns:
    """Captions come before classes. Raises MissingColumn unless the table holds pairs."""
    columns = common_columns(table, source, role)
    if source.templates and not any(CLASS_MARK in template for template in source.templates):
        answers: Iterable[Columns] = [next(_labels(table, source, role), Columns())]
    elif source.templates or (source.label_column and not source.caption_column):
        answers = chain(_labels(table, source, role), _other_labels(table, columns, role))
    else:
        answers = chain(
            *(_captions(table, source, role), _labels(table, source, role)),
            *(_reports(table), _other_labels(table, columns, role)),
        )
    return _completed(columns, answers, table, source, role, finds_images, "label" if source.templates else "caption")


def columns_of_examples(table: Table, source: Source, finds_images: FindsImages) -> Columns:
    """For a benchmark, where classes come before captions."""
    role = "evaluate"
    columns = replace(common_columns(table, source, role), uid=None, name=None)
    labels = () if source.caption_column and not source.label_column else _labels(table, source, role)
    answers = chain(labels, _captions(table, source, role), _other_labels(table, columns, role), _reports(table))
    return _completed(columns, answers, table, source, role, finds_images, "label or caption")


def common_columns(table: Table, source: Source, role: str) -> Columns:
    """All but the image and what is said of it."""
    uid, name = (next(iter(named_columns(field, table, source, role)), None) for field in ("uid", "name"))
    split = split_column(table, source, role)
    inferred = f" {split}" if split and plain(split.name) != "split" else ""
    groups = named_columns("group", table, source, role)
    if not source.group_column:  # with 1 and 0, these tell patients from controls
        arms, _ = flag_columns(table, [name for name in groups if plain(name) in ("patient", "groupid")])
        groups = tuple(name for name in groups if name not in arms)
    return Columns(uid=uid, name=name, split=split, groups=groups, inferred=inferred)


def describe_columns(table: Table, columns: Columns) -> str:
    def some(names: Sequence[str]) -> str:
        more = f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
        return ", ".join(repr(name[:40]) for name in names[:MOST_NAMED]) + more

    parts = [f"{purpose}: {some(names)}" for purpose, names in columns.purposes.items()]
    others = [*columns.rivals, *(name for name in table.columns if name and name not in columns.rivals)]
    if others := [name for name in others if name not in chain(*columns.purposes.values())]:
        parts.append(f"passed over: {some(others)}")
    return "; ".join(parts)


def is_prose(cells: Iterable[object]) -> bool:
    """Whether most of the cells that hold anything hold several words."""
    return _mostly(lambda text: len(_WORD.findall(text[:200])) >= 3, cells)


def _is_filled(cells: Sequence[object]) -> bool:
    return 2 * sum(map(bool, map(as_texts, cells))) >= len(cells)


def _mostly(holds: Callable[[str], object], cells: Iterable[object]) -> bool:
    texts = [found[0] for found in map(as_texts, cells) if found]
    return 2 * sum(map(bool, map(holds, texts))) > len(texts)


def _completed(
    columns: Columns,
    answers: Iterable[Columns],
    table: Table,
    source: Source,
    role: str,
    finds_images: FindsImages,
    purpose: str,
) -> Columns:
    """With the first of `answers`, and the image."""
    named = next(iter(named_columns("image", table, source, role)), None)
    answer = next(iter(answers), None) if table.has_header else None
    image = named
    if answer and not source.image_column and (not named or plain(named) in map(plain, IDS)):
        image = _image_column(table, named, answer.used, finds_images)
    if image is None:
        raise table.missing("image", "image", f"{role}.image_column")
    if answer is None:
        if asked := [name for name in map(table.column, USUAL_NAMES["caption"]) if name and purpose != "label"]:
            raise MissingColumn(
                f"`{asked[0]}` in {table.file.name} holds questions, not captions; name the column to use in "
                f"{role}.caption_column"
            )
        field = purpose.split()[0]
        raise table.missing(purpose, field, f"{role}.{field}_column")
    rivals: Iterable[str] = ()
    if not (source.caption_column or source.label_column or source.templates):
        rivals = (found.caption or "" for found in chain(_captions(table, source, role), _reports(table)))
    usual = {table.column(*USUAL_NAMES[field]) for field in ("caption", "label")}
    is_usual = image == named and bool(source.caption_column or source.label_column or usual.issuperset(answer.used))
    has_lists = any(_needs_parsing(cell) for name in answer.used for cell in table.sample.get(name, ()))
    return replace(
        columns,
        **{field: getattr(answer, field) for field in ("caption", "label", "flags", "has_uncertain")},
        image=image,
        guessed=not (is_usual or "caption" in plain(answer.caption or "")),
        rivals=tuple(name for name in dict.fromkeys(rivals) if name != answer.caption),
        inferred=columns.inferred
        + ("" if is_usual and not (has_lists or answer.flags) else f" {[image, *answer.used]}"),
    )


def _needs_parsing(cell: object) -> bool:
    """A list that is written as text, or a list of flags or of objects."""
    if isinstance(cell, list):
        return any(isinstance(item, dict) for item in cell) or (len(cell) > 2 and all(it in (0, 1) for it in cell))
    return as_list(cell) != [cell] and isinstance(cell, str)


def _image_column(table: Table, an_id: str | None, taken: Sequence[str], finds_images: FindsImages) -> str | None:
    """For a table with no column that is plainly called so. `an_id` is one that may name the images."""
    others = [name for name in table.columns if name not in (an_id, *taken) and MASK_WORDS.isdisjoint(words_in(name))]
    files = [name for name in others if any(has_image_extension(image_path(it)) for it in table.sample.get(name, ()))]
    files += filter(table.holds_bytes, others)
    if an_id and (not files or finds_images(an_id)):
        return an_id
    ids = (name for name in others if name not in files and IMAGE_WORDS.intersection(words_in(name)))
    return next(filter(finds_images, chain(files, ids)), an_id or next(iter(files), None))


def _captions(table: Table, source: Source, role: str) -> Iterator[Columns]:
    if source.caption_column:
        yield Columns(caption=named_columns("caption", table, source, role)[0])
        return
    plainest, *others = USUAL_NAMES["caption"]
    of_figures = [it for it in map(table.column, FIGURE_CAPTIONS) if it and _is_filled(table.sample.get(it, ()))]
    for name in filter(None, map(table.column, (plainest, *of_figures, *others))):
        if "caption" in plain(name) or not _mostly(_QUESTION.search, table.sample.get(name, ())):
            yield Columns(caption=name)
    for name, cells in table.sample.items():
        if "caption" in plain(name) and is_prose(cells):
            yield Columns(caption=name)


def _reports(table: Table) -> Iterator[Columns]:
    """Under names that other things have too, so only if they hold sentences."""
    for name in filter(None, map(table.column, REPORTS)):
        if is_prose(table.sample.get(name, ())):
            yield Columns(caption=name)


def _labels(table: Table, source: Source, role: str) -> Iterator[Columns]:
    """Those that the settings name, or the one with a usual name."""
    names = named_columns("label", table, source, role)
    may_be_flags = len(names) > 1 or (names and _may_be_one_flag(names[0], table, source))
    flags = flag_columns(table, names)[0] if may_be_flags else {}
    if flags and len(flags) == len(names):
        yield as_flags(flags)
    elif len(names) > 1:
        odd = next(name for name in names if name not in flags)
        raise not_only_flags(table, odd, f"take it out of {role}.label_column")
    elif names:
        yield Columns(label=names[0])


def _may_be_one_flag(name: str, table: Table, source: Source) -> bool:
    """`Edema` with 1 and 0 is. But 1 and 0 may have class names, and `yes` and `no` may fit the user's templates."""
    if _is_called_label(name) or with_class_names(source, table.file, class_names_in(table, name)).class_names:
        return False
    return not source.templates or _mostly(NUMBER.fullmatch, table.sample.get(name, ()))


def _is_called_label(name: str) -> bool:
    """As `Majority Vote Label` and `class_id` are, and `diagnosis_confirm_type` is not."""
    is_usual = plain(name) in map(plain, (*USUAL_NAMES["label"], *MORE_LABELS))
    return is_usual or bool(_CALLED_LABEL.search(" ".join(words_in(name))))


def _other_labels(table: Table, common: Columns, role: str) -> Iterator[Columns]:
    """One column that sounds like labels and holds words, a column for each label, or one that holds numbers."""
    free = [name for name in table.sample if name not in common.used and name != table.column(*USUAL_NAMES["image"])]
    called = [*filter(None, map(table.column, MORE_LABELS)), *filter(_is_called_label, free)]
    called = [name for name in called if name in free]
    for name in called:
        if _mostly(lambda text: flag_in(text) is None and re.search(r"[^\W\d]", text), table.sample[name]):
            yield Columns(label=name)
    findings = [name for name in free if NOT_FINDINGS.isdisjoint(words_in(name))]
    flags, spoilt = flag_columns(table, findings)
    flags = {name: values for name, values in flags.items() if 1 in values}
    if spoilt and len(flags) + len(spoilt) > 1:  # to pass over it would lose a label without a word
        raise not_only_flags(table, spoilt[0], f"mend that cell, or list the columns to use in {role}.label_column")
    if len(flags) > 1:
        yield as_flags(flags)
    yield from (Columns(label=name) for name in called)

"""Data that names its splits. A test split is never a target, and is a pool only when asked for.

A split of an unknown name, such as `holdout`, is most likely kept for testing too, so it is left out.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from clipsieve.errors import UserError
from clipsieve.io.files import suffix_of
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import ParquetTable, as_text
from clipsieve.progress import log
from clipsieve.settings.inputs import Source

Route = tuple[str, ...]  # the names on a path that can name a split

UNKNOWN = "unknown"

_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val")
_FILLER = r"(?:set|split|data|images|captions|labels|metadata|pairs|list|\d+(?:-of-\d+)?(?:-[0-9a-f]+)?)"
_NAME = re.compile(rf"(?:{_FILLER}[-_ ])?({'|'.join(_WORDS)})(?:set|\d+)?(?:[-_ ]{_FILLER})*(?:\.\w+)*")
# A closed list of words, since `test_tube` and `stress_test` are classes.
_WHICH = rf"(?:{_FILLER}|external|internal|ext|int|public|private|hidden|unseen|final|ood|id|[a-z])"
_KEPT_BACK = r"(?:h[oe]ld[-_ ]?out|eval|evaluation|test|testing|val|valid|validation)"
_HELD_OUT = re.compile(
    rf"(?:{_WHICH}[-_ ]){{0,3}}{_KEPT_BACK}(?:set|\d+|[ab])?(?:[-_ ](?:{_WHICH}|test)){{0,3}}(?:\.\w+)*"
)
_NEUTRAL = re.compile(r"(?:(?:data|set|images|captions|metadata|pairs|pool|shards?|part|of)|[-_ \d])+(?:\.\w+)*")
_BESIDE_IMAGES = (".txt", ".json", ".caption")


def split_named(name: str) -> str | None:
    """The split behind a name such as `Testing`, `valid_captions.csv` or `train-00000-of-00004.parquet`."""
    match = _NAME.fullmatch(name.lower())
    return _WORDS[match[1]] if match else None


@lru_cache(maxsize=256)
def split_in_cell(cell: str) -> str | None:
    """Whatever a `split` column or field holds is the name of a split."""
    return (split_named(unicodedata.normalize("NFKC", cell).rstrip(".")) or UNKNOWN) if cell else None


def splits_in(table: ParquetTable, groups: Sequence[int] | None = None) -> Iterator[str | None]:
    """The split of each row. Nothing, if the table has no such column."""
    if column := table.column("split"):
        yield from (split_in_cell(as_text(row[column])) for row in table.rows([column], groups))


def spread(items: list, count: int) -> list:
    """At most `count` of them, from start to end: a sample in which to look for a split."""
    return items[:: -(-len(items) // count)]


def split_of(names: Iterable[str]) -> str | None:
    """By the folders on a path. Held-out data wins wherever it stands; else the outermost, as a train is a class."""
    found = [split for split in map(_split_of_name, names) if split]
    return next((split for split in ("test", UNKNOWN) if split in found), next(iter(found), None))


def splits_of_files(paths: Sequence[str], source: Source, outer: Sequence[str] = ()) -> list[str | None]:
    """The split of each path in a pool, by its names and by those beside it. `outer` names the pool's own folder."""
    routes: list[Route] = []
    kinds: dict[Route, set[str]] = defaultdict(set)
    for path in paths:
        *folders, name = path.split("/")
        kind = "image" if may_be_image(name) else suffix_of(name)
        routes.append((*folders, *([] if kind in ("image", *_BESIDE_IMAGES) else [name])))
        kinds[routes[-1]].add(kind)
    strays = set() if outer else _beside_known_splits(kinds, source)
    splits = {}
    for route in kinds:
        is_stray = any(route[:depth] in strays for depth in range(1, len(route) + 1))
        splits[route] = split_of([*outer, *route]) or (UNKNOWN if is_stray else None)
    return [splits[route] for route in routes]


@lru_cache(maxsize=4096)
def _split_of_name(name: str) -> str | None:
    return split_named(name) or (UNKNOWN if _HELD_OUT.fullmatch(name.lower()) else None)


def _beside_known_splits(kinds: dict[Route, set[str]], source: Source) -> set[Route]:
    """Files and folders that hold what a known split beside them does: `site_b/` beside `train/`, not `tables/`."""
    held: dict[Route, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for route, found in kinds.items():
        for level, name in enumerate(route):
            held[route[:level]][name] |= found if found == {suffix_of(name)} else {f"/{kind}" for kind in found}
    strays: set[Route] = set()
    for parent, children in held.items():
        known = {name: split for name in children if (split := split_named(name))}
        contents = {content for name in known for content in children[name]}
        is_one_class = len(known) == 1 and contents == {"/image"} and (*parent, *known) not in held
        if is_one_class or source.class_level == len(parent) + 1:  # a class may be called `train` or `valid`
            continue
        for name in children.keys() - known:
            is_the_rest = "train" not in known.values() and _NEUTRAL.fullmatch(name.lower())
            if children[name] & contents and not is_the_rest:
                strays.add((*parent, name))
    return strays


class SplitFilter:
    """Keeps what belongs to the wanted splits or to none, and counts the rest. Filters may count in one `left_out`."""

    def __init__(self, source: Source, role: str, present: Iterable[str | None], left_out: Counter[str] | None = None):
        # `present` is gone through only if the choice depends on it.
        wanted = source.split or ("val" if role == "target" and "val" in present else "train")
        self.wanted = tuple(wanted.split("+"))
        self.left_out = Counter[str]() if left_out is None else left_out

    def keeps(self, split: str | None, count: int = 1) -> bool:
        if split is None or split in self.wanted:
            return True
        self.left_out[split] += count
        return False


def report_left_out(left_out: Counter[str], role: str, place: str, unit: str, *, kept: bool) -> None:
    if not left_out:
        return
    counts = ", ".join(f"{split}: {count:,} {unit}" for split, count in sorted(left_out.items()))
    usable = sorted(left_out.keys() - {UNKNOWN, "test" if role == "target" else ""})
    advice = [f"set {role}.split={usable[0]} to read that"] if usable else []
    advice += [f"if the unknown splits are for training, set {role}.split=train+unknown"] if UNKNOWN in left_out else []
    if not kept:
        raise UserError(
            f"{place} holds only other splits ({counts}); {'; '.join(advice) or 'a target is never test data'}"
        )
    log.warning("%s: other splits of %s are not read (%s)", role, place, "; ".join([counts, *advice]))

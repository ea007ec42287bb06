"""Data that names its splits. A test split is never a target, and is a pool only when asked for.

A split of an unknown name, such as `holdout`, is most likely kept for testing too, so it is left out.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from clipsieve.errors import UserError
from clipsieve.io.files import suffix_of
from clipsieve.io.images import may_be_image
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
_ALL_FOR_TRAINING = re.compile(r"restval|train(?:ing)?[-_+ &]*val(?:id|idation)?")  # the first is Karpathy's
_KIND_OF_PART = re.compile(r"[-_ ](?:cohort|group|fold|partition|cases|patients)[-_ ]?\d*$")  # after a cell's split

_WORDS_WITHIN = _WORDS | dict.fromkeys(("holdout", "heldout", "eval"), UNKNOWN)
_COMMON_WORDS = ("valid", "validate", "dev")  # they mean a split only beside a twin
_EVERYDAY = ("dev", "development", "evaluation")
_SPLIT_HEADINGS = frozenset(("split", "set", "subset", "partition", "fold"))
_SPLIT_HINTS = _SPLIT_HEADINGS | {"dataset", "phase", "usage", "stage", "mode", "cohort"}
_DATA_WORDS = re.compile(r"set|split|data|dataset|images?|imgs?|input|ground|truth|gt|labels?|files|jpe?g|png|v|\d+")
_VERSION_WORDS = re.compile(rf"{_DATA_WORDS.pattern}|task|part|phase|batch|[a-z]{{1,2}}")
_YEAR = re.compile(r"20\d\d")
_NUMBERED_CLASS = re.compile(r"(?:\d{1,3}|n\d{8})(?!\d)")  # `012_test_tube`, or as ImageNet has them
_DATA_FILE = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|xlsx|npz|tar|tgz|zip)(\.\w+)?$", re.IGNORECASE)


def split_named(name: str) -> str | None:
    """The split behind a name such as `Testing`, `valid_captions.csv` or `train-00000-of-00004.parquet`."""
    match = _NAME.fullmatch(name.lower())
    return _WORDS[match[1]] if match else None


@lru_cache(maxsize=4096)
def words_in(name: str) -> tuple[str, ...]:
    """`ISIC2018_TestInput` has isic, 2018, test and input."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))


def split_within(name: str, beside: Iterable[str] = ()) -> str | None:
    """The split that one word of a longer name gives, as in `ISIC2018_Task3_Test_Input`.

    `stress_test` and `test_tube` are classes. So a folder's name must also sound like a data set's, or have a twin
    for another split among the names `beside` it.
    """
    found = _split_word(name)
    if found is None:
        return None
    split, place, _ = found
    words = words_in(name)
    after = words[place + 1 :]
    is_data = bool(_DATA_FILE.search(name)) or (bool(after) and all(map(_DATA_WORDS.fullmatch, after)))
    if place > 0 and any(map(str.isdigit, words)) and not _NUMBERED_CLASS.match(name):
        # `BraTS2021_Test_Slices` and `CRC-VAL-HE-7K`, but not `covid19_test_positive`
        is_data |= any(map(_YEAR.fullmatch, words)) or all(map(_VERSION_WORDS.fullmatch, after))
    return split if (is_data and words[place] not in _COMMON_WORDS) or has_twin(name, beside) else None


def has_twin(name: str, beside: Iterable[str]) -> bool:
    """As `chest_test` has in `chest_train`."""
    own, others = _split_word(name), filter(None, map(_split_word, beside))
    return own is not None and any(split != own[0] and rest == own[2] for split, _, rest in others)


@lru_cache(maxsize=2**16)
def _split_word(name: str) -> tuple[str, int, tuple[str, ...]] | None:
    """The split, the place of its word, and the other words. `train_test_split.csv` has none."""
    words = [re.sub(r"^(train|val|test)(set|data)$", r"\1", word) for word in words_in(name)]
    places = {_WORDS_WITHIN[word]: place for place, word in enumerate(words) if word in _WORDS_WITHIN}
    if len(places) != 1:
        return None
    ((split, place),) = places.items()
    return split, place, tuple(word for word in words if word.isalpha() and word not in _WORDS_WITHIN)


@lru_cache(maxsize=256)
def split_in_cell(cell: str) -> str | None:
    """Whatever a `split` column or field holds is the name of a split."""
    name = _KIND_OF_PART.sub("", unicodedata.normalize("NFKC", cell).rstrip(".").lower())
    return "train" if _ALL_FOR_TRAINING.fullmatch(name) else (split_named(name) or UNKNOWN) if cell else None


def is_split_name(cell: str) -> bool:
    """Of a cell in a column that may hold anything."""
    name = _KIND_OF_PART.sub("", cell.lower())
    return split_in_cell(cell) not in (None, UNKNOWN) or bool(_HELD_OUT.fullmatch(name)) or name == "development"


def names_split(heading: str, cell: str) -> bool:
    """Whether this one cell shows its column or field to hold splits. A `phase` may be `evaluation` and hold none."""
    words = words_in(heading)
    is_likely = not _SPLIT_HEADINGS.isdisjoint(words) or (hints_at_splits(heading) and cell.lower() not in _EVERYDAY)
    return is_likely and is_split_name(cell)


def hints_at_splits(heading: str) -> bool:
    return not _SPLIT_HINTS.isdisjoint(words_in(heading))


def spread(items: list, count: int) -> list:
    """At most `count` of them, from start to end: a sample in which to look for a split."""
    return items[:: -(-len(items) // count)]


def split_of(names: Iterable[str], *, whole_names: bool = False) -> str | None:
    """By the folders on a path."""
    return foremost(_split_of_name(name) or (None if whole_names else split_within(name)) for name in names)


def foremost(splits: Iterable[str | None]) -> str | None:
    """Held-out data wins wherever it stands; else the outermost, as a train is a class."""
    found = list(filter(None, splits))
    return next((split for split in ("test", UNKNOWN) if split in found), next(iter(found), None))


def splits_of_routes(routes: Collection[Route], outer: Sequence[str] = ()) -> dict[Route, str | None]:
    """By the names on each, which are seen beside those of the others."""
    beside: dict[Route, dict[tuple[str, tuple[str, ...]], str]] = defaultdict(dict)  # one name of each kind
    for route in routes:
        for level, name in enumerate(route):
            if found := _split_word(name):
                beside[route[:level]][found[0], found[2]] = name

    def named(route: Route, level: int) -> str | None:
        return _split_of_name(route[level]) or split_within(route[level], beside.get(route[:level], {}).values())

    return {route: foremost([split_of(outer), *(named(route, at) for at in range(len(route)))]) for route in routes}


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
    splits = splits_of_routes(kinds, outer)
    for route, split in splits.items():
        if split is None and any(route[:depth] in strays for depth in range(1, len(route) + 1)):
            splits[route] = UNKNOWN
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

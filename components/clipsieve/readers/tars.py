"""WebDataset shards: tar files in which the members of one sample share a base name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from clipsieve.io.archives import Member, read_members, walk_tar
from clipsieve.io.files import Digest, File, is_litter, local_copy, locate
from clipsieve.io.images import IMAGE_EXTENSIONS, without_header
from clipsieve.readers.downloads import failed_downloads
from clipsieve.readers.entries import Entry, entry_of, read_entries, record_splits
from clipsieve.readers.pairs import Pair, Skipped
from clipsieve.settings.source import Source

Sample = dict[str, Member]  # by extension

MEMBERS_PEEKED = 64


@dataclass(frozen=True)
class TarShard:
    file: File
    source: Source
    downloads: File | None = None  # img2dataset's table of what it tried to put in the shard
    left_out: frozenset[int] = frozenset()  # the offsets of the records that name an unwanted split
    embedded = False

    @property
    def name(self) -> str:
        return self.file.name

    def identity(self, digest: Digest) -> str:
        files = " ".join(file.identity(digest) for file in (self.file, self.downloads) if file)
        return files + self.source.reading() + (f" {self.source.split}" if self.left_out else "")

    def check(self) -> None:
        """Catch a cut download by its end, since walking every shard of a large pool takes minutes."""
        if self.file.compression:
            return
        ends_well = self.file.is_remote or self.file.read(max(0, self.file.size - 1024), 1024) == bytes(1024)
        if not ends_well or self.file.size % 512:
            self.count()

    def count(self) -> int:
        return len(self._entries(walk_tar(self.file), self.downloads))

    def peek(self) -> Iterator[Pair | Skipped]:
        """The first few samples, without reading on to the end. Members that come later are not seen."""
        return self._read(self._entries(islice(walk_tar(self.file), MEMBERS_PEEKED)))

    def starts_with_splits(self) -> bool:
        return any(record_splits(self._entries(islice(walk_tar(self.file), MEMBERS_PEEKED)), self.source))

    def splits(self) -> dict[int, str | None]:
        """The split of each sample, by the offset of its record; -1 stands for the samples that have none."""
        with local_copy(self.file) as copy:
            entries = self._entries(walk_tar(copy, called=self.file))
            return dict(zip(map(_record_offset, entries), record_splits(entries, self.source), strict=True))

    def extensions(self) -> list[str]:
        names = (member.inner.rpartition("/")[2] for member in islice(walk_tar(self.file), MEMBERS_PEEKED))
        return [name for name, _ in Counter(name.partition(".")[2] or name for name in names).most_common(6)]

    def read(self) -> Iterator[Pair | Skipped]:
        with local_copy(self.file) as copy:
            yield from self._read(self._entries(walk_tar(copy, called=self.file), self.downloads))

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        return [without_header(image) for image in _read_at(self.file, locators)]

    def _read(self, entries: list[Entry]) -> Iterator[Pair | Skipped]:
        locators = [_locator(it.parts["image"]) if "image" in it.parts else "" for it in entries]
        return read_entries(entries, locators, self.source)

    def _entries(self, members: Iterable[Member], downloads: File | None = None) -> list[Entry]:
        image_column, caption_column = (
            (it or "").lower().lstrip(".") for it in (self.source.image_column, self.source.caption_column)
        )
        extensions = {
            "image": [image_column] if image_column else IMAGE_EXTENSIONS,
            "caption": [caption_column] if caption_column else ["txt", "text", "caption"],
            "record": ["json"],
            "label": ["cls"],
        }
        entries = []
        for key, sample in _samples(members, [it for it in (image_column, caption_column) if "." in it]):
            if sample is None:
                entries.append(Entry(key, {}, problem="members of several samples share one name"))
            else:
                parts = {kind: next(filter(None, map(sample.get, names)), None) for kind, names in extensions.items()}
                entries.append(entry_of(key, parts))
        if downloads:
            entries += failed_downloads(downloads, (entry.name for entry in entries), self.source)
        return [entry for entry in entries if _record_offset(entry) not in self.left_out]


def index_tar(path: Path) -> dict[str, dict[str, str]]:
    """For each key, the locator of each of its members, by extension. Empty where samples share the key."""
    index: dict[str, dict[str, str]] = {}
    for key, sample in _samples(walk_tar(locate(path)), []):
        index[key] = {} if key in index else {extension: _locator(it) for extension, it in (sample or {}).items()}
    return index


def read_tar(path: Path, locators: Sequence[str]) -> list[bytes]:
    return _read_at(locate(path), locators)


def _record_offset(entry: Entry) -> int:
    return entry.parts["record"].offset if "record" in entry.parts else -1


def _locator(member: Member) -> str:
    return f"{member.offset}:{member.size}"


def _read_at(file: File, locators: Sequence[str]) -> list[bytes]:
    places = (map(int, locator.split(":")) for locator in locators)
    return read_members([Member(file, size, "member", offset) for offset, size in places])


def _samples(members: Iterable[Member], long_extensions: Sequence[str]) -> Iterator[tuple[str, Sample | None]]:
    """Members need not be adjacent. A key runs to the last dot, as real keys hold dots: `fig.1.jpg` is of `fig.1`."""
    by_key: dict[str, list[tuple[int, str, Member]]] = defaultdict(list)
    for place, member in enumerate(it for it in members if not any(map(is_litter, it.inner.split("/")))):
        name = member.inner.rpartition("/")[2].lower()
        extension = next((it for it in long_extensions if name.endswith(f".{it}")), name.rpartition(".")[2])
        key = member.inner[: -len(extension) - 1] if "." in name else member.inner
        by_key[key].append((place, extension, member))
    for key, found in by_key.items():
        owner, _, word = key.rpartition(".")
        extensions = {extension for _, extension, _ in found}
        is_pair = extensions.intersection(IMAGE_EXTENSIONS) and extensions & {"txt", "json", "cls"}
        if owner in by_key and word[:1].isalpha() and not is_pair:
            continue  # `a.mask.png` and `a.clip.npy` are more members of `a`
        if len(extensions) == len(found):
            yield key, {extension: member for _, extension, member in found}
        else:
            yield from ((key, sample) for sample in _told_apart(found, len(extensions)))


def _told_apart(found: list[tuple[int, str, Member]], width: int) -> list[Sample | None]:
    """Joined shards repeat their keys. Only whole samples, each in one piece, can be paired without a guess."""
    runs = [found[start : start + width] for start in range(0, len(found), width)]
    samples: list[Sample | None] = [{extension: member for _, extension, member in run} for run in runs]
    if all(len(it or ()) == width for it in samples) and all(run[-1][0] - run[0][0] < width for run in runs):
        return samples
    return [None] * max(Counter(extension for _, extension, _ in found).values())

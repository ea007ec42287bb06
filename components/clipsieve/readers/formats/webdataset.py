"""WebDataset shards: tar files in which the members of one sample share a base name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain, compress, islice

from clipsieve.io.archives import Member, read_members, walk_tar
from clipsieve.io.files import Digest, File, local_copy
from clipsieve.io.images import IMAGE_EXTENSIONS, may_be_image
from clipsieve.io.tables import TABLES
from clipsieve.readers.formats.parts import failed_downloads, read_parts, splits_in_json, with_parts
from clipsieve.readers.labels import with_class_names
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.pairs import Pair, Shard, Skipped, as_pair
from clipsieve.readers.records import Record
from clipsieve.readers.splits import SplitFilter, report_left_out, spread
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store, key_of

Sample = dict[str, Member]  # by extension

MEMBERS_PEEKED = 64
SHARDS_TRIED = 3  # for a pair
SHARDS_SAMPLED = 8  # for a split in their JSON. Only if there is one is the JSON of all shards read
SPLIT_COUNTS_FORMAT = 2


@dataclass(frozen=True)
class TarShard(Shard):
    """A locator is the image's offset and size."""

    file: File
    source: Source
    downloads: File | None = None  # img2dataset's table of what it tried to put in the shard
    has_other_splits: bool = False  # samples whose JSON names a split that `source` does not ask for
    kinds: tuple[str, ...] = ("image", "caption", "json", "label")  # the parts that are read

    @property
    def name(self) -> str:
        return self.file.name

    def identity(self, digest: Digest) -> str:
        files = " ".join(file.identity(digest) for file in (self.file, self.downloads) if file)
        return files + self.source.reading() + (f" {self.source.split}" if self.has_other_splits else "")

    def count(self) -> int:
        with local_copy(self.file) if self.has_other_splits else nullcontext(self.file) as file:
            return len(self.listed(walk_tar(file, called=self.file), self.downloads))

    def records(self, *, with_images: bool = True) -> Iterator[Record]:
        with local_copy(self.file) as copy:
            listed = self.listed(walk_tar(copy, called=self.file), self.downloads)
            yield from read_parts(listed, self.source, with_images=with_images)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        places = (map(int, locator.split(":")) for locator in locators)
        return iter(read_members([Member(self.file, size, "member", offset) for offset, size in places]))

    def check(self) -> None:
        """Catch a cut download by its end, since walking every shard of a large pool takes minutes."""
        if self.file.compression:
            return
        ends_well = self.file.is_remote or self.file.read(max(0, self.file.size - 1024), 1024) == bytes(1024)
        if not ends_well or self.file.size % 512:
            self.count()

    def peek(self) -> Iterator[Pair | Skipped]:
        """The first few samples, without reading on to the end. Members that come later are not seen."""
        records = read_parts(self.listed(self.first_members()), self.source)
        return (as_pair(record, self.source) for record in records)

    def extensions(self) -> list[str]:
        names = (member.inner.rpartition("/")[2] for member in self.first_members())
        return [name for name, _ in Counter(name.partition(".")[2] or name for name in names).most_common(6)]

    def split_counts(self, store: Store | None) -> dict[str, int]:
        """How many samples are of each split, and under "" of none. It takes a pass over the shard, so it is stored."""

        def count() -> dict[str, int]:
            with local_copy(self.file) as copy:
                splits = splits_in_json(self.listed(walk_tar(copy, called=self.file)), self.source)
            return Counter(split or "" for split in splits)

        if store is None:
            return count()
        key = key_of(SPLIT_COUNTS_FORMAT, self.identity(store.digest))
        return store.make("split_counts", key, lambda out: count()).summary

    def first_members(self) -> Iterator[Member]:
        return islice(walk_tar(self.file), MEMBERS_PEEKED)

    def listed(self, members: Iterable[Member], downloads: File | None = None) -> list[Record]:
        """A record for each sample, with its parts still unread."""
        image_column = (self.source.image_column or "").lower().lstrip(".")
        caption_column = (self.source.caption_column or "").lower().lstrip(".")
        extensions = {
            "image": [image_column] if image_column else IMAGE_EXTENSIONS,
            "caption": [caption_column] if caption_column else ["txt", "text", "caption"],
            "label": ["cls"],
            "json": ["json"],
            "npy": ["npy"],
        }
        records, shard = [], self.name
        for key, sample in _samples(members, [column for column in (image_column, caption_column) if "." in column]):
            record = Record(key, origin=f"{key} in {shard}")
            if sample is None:
                record.problem = "members of several samples share one name"
            else:
                parts = {kind: next(filter(None, map(sample.get, extensions[kind])), None) for kind in self.kinds}
                with_parts(record, parts)
            if image := record.parts.get("image"):
                record.locator = f"{image.offset}:{image.size}"
            records.append(record)
        if downloads:
            records += failed_downloads(downloads, (record.name for record in records), self.source)
        if self.has_other_splits:
            return list(compress(records, map(self.source.asks_for, splits_in_json(records, self.source))))
        return records


def open_shards(listing: Listing) -> Found | None:
    tars, source, role = listing.with_suffix(".tar"), listing.source, listing.role
    if not tars:
        return None
    extensions = TarShard(tars[0], source).extensions()
    if "cls" in extensions:
        source = with_class_names(source, tars[0])
    downloads = {file.beside(".tar"): file for file in listing.with_suffix(".parquet")}
    shards = [TarShard(file, source, downloads.get(file.address)) for file in tars]
    for shard in shards:
        shard.check()
    others = sorted(set(listing.files) - {shard.downloads for shard in shards})
    starts = (shard.listed(shard.first_members()) for shard in spread(shards, SHARDS_SAMPLED))
    if any(any(splits_in_json(records, source)) for records in starts):
        counts = [shard.split_counts(listing.store) for shard in shards]
        splits, kept = SplitFilter(source, role, chain(*counts)), []
        for shard, by_split in zip(shards, counts, strict=True):
            unwanted = [split for split, count in by_split.items() if not splits.keeps(split or None, count)]
            if not unwanted or len(unwanted) < len(by_split):
                kept.append(
                    replace(shard, source=shard.source.with_splits(splits.wanted), has_other_splits=bool(unwanted))
                )
        report_left_out(splits.left_out, role, source.path or "", "samples", kept=bool(kept))
        shards = kept
    has_pair = any(isinstance(item, Pair) for shard in shards[:SHARDS_TRIED] for item in shard.peek())
    # A tar can have all its images before its first caption. With a table beside it, that is unlikely.
    if not has_pair and not any(file.suffix in TABLES for file in others):
        filled = islice((shard for shard in shards if shard.extensions()), SHARDS_TRIED)
        has_pair = any(isinstance(item, Pair) for shard in filled for item in shard.read())
    if not has_pair:
        listing.doubts.append(
            f"no sample in {tars[0].name} has both an image and a caption (its members end in: "
            f"{', '.join(extensions) or 'nothing'}); set {role}.image_column and {role}.caption_column "
            "to two of those, or add a table of captions"
        )
        return None
    listing.note_unread([file for file in others if file.suffix in (*TABLES, ".zip") or may_be_image(file.address)])
    return Found("WebDataset shards", shards, has_pairs=True)


def _samples(members: Iterable[Member], long_extensions: Sequence[str]) -> Iterator[tuple[str, Sample | None]]:
    """Members need not be adjacent. A key runs to the last dot, as real keys hold dots: `fig.1.jpg` is of `fig.1`."""
    by_key: dict[str, list[tuple[int, str, Member]]] = defaultdict(list)
    for place, member in enumerate(member for member in members if not member.is_litter):
        name = member.inner.rpartition("/")[2].lower()
        extension = next((long for long in long_extensions if name.endswith(f".{long}")), name.rpartition(".")[2])
        key = member.inner[: -len(extension) - 1] if "." in name else member.inner
        by_key[key].append((place, extension, member))
    for key, found in by_key.items():
        owner, _, word = key.rpartition(".")
        extensions = {extension for _, extension, _ in found}
        is_pair = extensions.intersection(IMAGE_EXTENSIONS) and extensions & {"txt", "json", "cls"}
        if owner in by_key and word[:1].isalpha() and not is_pair:
            continue  # `a.mask.png` and `a.clip.npy` are more members of `a`
        # Joined shards repeat their keys. Only whole samples, each in one piece, can be paired without a guess.
        width = len(extensions)
        runs = [found[start : start + width] for start in range(0, len(found), width)]
        samples = [{extension: member for _, extension, member in run} for run in runs]
        are_in_one_piece = len(runs) == 1 or all(run[-1][0] - run[0][0] < width for run in runs)
        if are_in_one_piece and all(len(sample) == width for sample in samples):
            yield from ((key, sample) for sample in samples)
        else:
            yield from [(key, None)] * max(Counter(extension for _, extension, _ in found).values())

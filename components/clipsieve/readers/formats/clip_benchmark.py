"""clip_benchmark's layout: WebDataset shards `SPLIT/0.tar` and so on, beside the class names and the templates."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.files import Digest, locate
from clipsieve.readers.formats.webdataset import TarShard
from clipsieve.readers.labels import flagged_labels, read_classes, read_lines, read_templates
from clipsieve.readers.records import Dataset, MissingFiles, Record, Task, existing
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import key_of

COUNT_FILE = "nshards.txt"
# For each task, the kind of part that holds the answer, and its extension.
ANSWERS = {"classification": ("label", "cls"), "multilabel": ("npy", "npy"), "retrieval": ("caption", "txt")}


def is_dataset(path: Path) -> bool:
    return any(path.glob("test/*.tar")) or (path / "test" / COUNT_FILE).is_file()


def open_dataset(folder: Path) -> Dataset:
    type_file = folder / "dataset_type.txt"
    task = cast(Task, " ".join(read_lines(type_file)).strip().lower() or "classification")
    if task not in ANSWERS:
        raise UserError(f"{type_file} says {task!r}; it should say one of {', '.join(ANSWERS)}")
    names = ["test", *(name for name in ("train", "val") if (folder / name / COUNT_FILE).is_file())]
    splits = {name: TarSplit(folder / name, task) for name in names}
    splits["test"].tars()  # fails now if a shard is missing
    if task == "retrieval":
        return Dataset(task, splits)
    return Dataset(task, splits, read_classes(folder), read_templates(folder))


@dataclass(frozen=True)
class TarSplit:
    """A name or a locator is that within a shard, after the shard's name and a slash."""

    folder: Path
    task: Task

    def tars(self) -> list[Path]:
        count = "".join(read_lines(existing(self.folder / COUNT_FILE)))
        if not count.isdecimal():
            raise UserError(f"{self.folder / COUNT_FILE} holds no number; write the shard count in it")
        tars = []
        for number in range(int(count)):
            tars.append(self.folder / f"{number}.tar")
            if not tars[-1].is_file():
                raise MissingFiles(f"{tars[-1]} is missing, of the {count} that {COUNT_FILE} promises; restore it")
        if (extra := self.folder / f"{count}.tar").is_file():
            raise UserError(f"{extra} is beyond the {count} that {COUNT_FILE} promises; correct the count")
        return tars

    def identity(self, digest: Digest) -> str:
        return key_of([digest(tar) for tar in self.tars()])

    def records(self) -> Iterator[Record]:
        kind, extension = ANSWERS[self.task]
        for tar in self.tars():
            for record in self._shard(tar.name).records(with_images=False):
                if record.problem:
                    raise UserError(f"{record.origin} cannot be read ({record.problem}); mend the shard")
                if not record.parts.keys() >= {"image", kind}:
                    lacking = f".{extension} member" if "image" in record.parts else "image"
                    raise UserError(f"{record.origin} has no {lacking}; mend the shard, or check dataset_type.txt")
                try:
                    self._parse_answer(record)
                except (ValueError, IndexError, EOFError):  # their messages quote it
                    raise UserError(f"the answer for {record.origin} cannot be read; mend the shard") from None
                record.name, record.locator = f"{tar.name}/{record.name}", f"{tar.name}/{record.locator}"
                yield record

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        shard_called = cache(self._shard)
        for locator in locators:
            name, _, place = locator.partition("/")
            yield from shard_called(name).images([place])

    def _shard(self, name: str) -> TarShard:
        return TarShard(locate(self.folder / name), Source(), kinds=("image", ANSWERS[self.task][0], "npy", "json"))

    def _parse_answer(self, record: Record) -> None:
        if self.task == "retrieval":
            record.captions = [line for line in record.captions[0].splitlines() if line.strip()]
            return
        vector = np.load(io.BytesIO(record.columns["npy"])).ravel() if "npy" in record.columns else None
        if self.task == "multilabel":
            record.labels = flagged_labels(np.asarray(vector))
        else:
            (label,) = record.labels or ()
            record.labels = [str(int(label))]
            # In DataComp's sets, the vector holds metadata, and the region or income group comes first.
            record.subgroup = None if vector is None else int(vector[0])

"""clip_benchmark's layout: `SPLIT/0.tar` and so on, beside the class names and the templates."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents, Example, MissingFiles, Task, existing
from clipsieve.evaluation.layouts.wording import read_classes, read_lines, read_templates
from clipsieve.io.files import Digest
from clipsieve.io.images import IMAGE_EXTENSIONS
from clipsieve.readers.tars import index_tar, read_tar
from clipsieve.store.artifacts import key_of

COUNT_FILE = "nshards.txt"
ANSWER_MEMBER = {"classification": "cls", "multilabel": "npy", "retrieval": "txt"}


def open_webdataset(folder: Path) -> Contents:
    task = _task(folder)
    names = ["test", *(name for name in ("train", "val") if (folder / name / COUNT_FILE).is_file())]
    splits = {name: TarSplit(folder / name, task) for name in names}
    splits["test"].shards()
    if task == "retrieval":
        return Contents(task, splits)
    return Contents(task, splits, read_classes(folder), read_templates(folder))


def _task(folder: Path) -> Task:
    file = folder / "dataset_type.txt"
    match " ".join(read_lines(file)).strip().lower():
        case "" | "classification":
            return "classification"
        case "multilabel":
            return "multilabel"
        case "retrieval":
            return "retrieval"
        case other:
            raise UserError(f"{file} says {other!r}; it should say one of {', '.join(ANSWER_MEMBER)}")


@dataclass(frozen=True)
class TarSplit:
    folder: Path
    task: Task

    def shards(self) -> list[Path]:
        count = "".join(read_lines(existing(self.folder / COUNT_FILE)))
        if not count.isdecimal():
            raise UserError(f"{self.folder / COUNT_FILE} holds no number; write the shard count in it")
        shards = []
        for number in range(int(count)):
            shards.append(self.folder / f"{number}.tar")
            if not shards[-1].is_file():
                raise MissingFiles(f"{shards[-1]} is missing, of the {count} that {COUNT_FILE} promises; restore it")
        if (extra := self.folder / f"{count}.tar").is_file():
            raise UserError(f"{extra} is beyond the {count} that {COUNT_FILE} promises; correct the count")
        return shards

    def identity(self, digest: Digest) -> str:
        return key_of([digest(shard) for shard in self.shards()])

    def examples(self) -> Iterator[Example]:
        for shard in self.shards():
            for key, members in index_tar(shard).items():
                yield self._example(shard, key, members)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        for locator in locators:
            shard, _, place = locator.partition("/")
            yield from read_tar(self.folder / shard, [place])

    def _example(self, shard: Path, key: str, members: dict[str, str]) -> Example:
        image = next((members[it] for it in IMAGE_EXTENSIONS if it in members), None)
        answer = ANSWER_MEMBER[self.task]
        if image is None or answer not in members:
            lacking = f".{answer} member" if image else "image"
            raise UserError(f"{key} in {shard} has no {lacking}; mend the shard, or check dataset_type.txt")
        small = [it for it in dict.fromkeys((answer, "npy")) if it in members]
        contents = dict(zip(small, read_tar(shard, [members[it] for it in small]), strict=True))
        name, locator = f"{shard.name}/{key}", f"{shard.name}/{image}"
        try:
            if self.task == "retrieval":
                lines = contents["txt"].decode("utf-8-sig").splitlines()
                return Example(name, locator, captions=[line for line in lines if line.strip()])
            vector = np.load(io.BytesIO(contents["npy"])).ravel() if "npy" in contents else None
            if self.task == "multilabel":
                return Example(name, locator, np.flatnonzero(vector == 1).tolist())
            # In DataComp's sets, the vector holds metadata, and the group comes first.
            return Example(name, locator, [int(contents["cls"])], group=None if vector is None else int(vector[0]))
        except (ValueError, IndexError, EOFError):  # their messages quote it
            raise UserError(f"the answer for {key} in {shard} cannot be read; mend the shard") from None

"""Splits that are given as lists of images, as in ChestX-ray14's `test_list.txt` and Food-101's `meta/test.txt`."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from clipsieve.io.files import is_url, suffix_of
from clipsieve.io.json_layouts import has_image_extension
from clipsieve.readers.splits import UNKNOWN, split_named, split_within, words_in

LIST_FOLDERS = (".", "meta", "annotations", "splits", "split", "lists", "ImageSets/Main")
MOST_LISTS = 256  # more are captions, such as `test_0001.txt`

_MAY_BE_LIST = re.compile(r"(?:train|test|eval|h[oe]ld).*\.txt$", re.IGNORECASE)


class SplitLists:
    """Only lists of held-out images count, for an image in no list is wanted as much as one in `train.txt`."""

    def __init__(self, root: str) -> None:
        self._root = root

    def split_of(self, path: str) -> str | None:
        """A line may give the end of the path, with or without the extension."""
        if not self._held_out:
            return None
        return next(filter(None, map(self._held_out.get, endings_of(path))), None)

    @cached_property
    def _held_out(self) -> dict[str, str]:
        """A name that a list for training has too stands for two images, so it tells nothing."""
        lists: dict[str, list[Path]] = {"train": [], UNKNOWN: [], "test": []}
        folders = () if is_url(self._root) else (Path(self._root, name) for name in LIST_FOLDERS)
        names = ((folder, name) for folder in folders if folder.is_dir() for name in os.listdir(folder))  # noqa: PTH208
        files = [folder / name for folder, name in names if _MAY_BE_LIST.search(name)]
        for file in filter(Path.is_file, files if len(files) <= MOST_LISTS else ()):
            is_for_training = any(word.startswith("train") for word in words_in(file.name))
            split = split_named(file.name) or split_within(f"{file.stem}.csv") or ("train" * is_for_training)
            lists.get(split, []).append(file)
        held_out = {name: split for split in (UNKNOWN, "test") for file in lists[split] for name in _names_in(file)}
        trained = {name for file in lists["train"] if held_out for name in _names_in(file)}
        return {name: split for name, split in held_out.items() if name not in trained}


def _names_in(file: Path) -> list[str]:
    """A line may end in labels. Bytes that are no text make names that fit no image."""
    lines = file.read_text("utf-8-sig", "replace").splitlines()
    names = (re.sub(r"(?:[\s,]+-?\d+){1,99}$", "", line[:1024].strip()) for line in lines)
    return [without_extension(name) for name in names if name]


def endings_of(path: str) -> Iterator[str]:
    """What a list may call this file, the fullest name first."""
    parts = without_extension(path).split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def without_extension(path: str) -> str:
    """With forward slashes."""
    path = path.replace("\\", "/").removeprefix("./")
    return path[: -len(suffix_of(path))] if has_image_extension(path) else path

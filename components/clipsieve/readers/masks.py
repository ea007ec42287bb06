"""Segmentation masks that lie among the images, and are no pictures to train on or to score."""

import re
from collections.abc import Collection
from functools import lru_cache

from clipsieve.io.files import suffix_of
from clipsieve.io.images import may_be_image

MASK_WORDS = frozenset(("mask", "masks", "seg", "segmentation", "segmentations", "superpixels", "gt", "groundtruth"))

_MARK = rf"(?:{'|'.join(sorted(MASK_WORDS))}|segmask|labels?|anno|annotations?)"
_ANY_MARK = re.compile(f"{_MARK}|truth", re.IGNORECASE)
_AFTER = re.compile(rf"(.+?)[-_. ]+(?:(?:[a-z]+[-_ ])?{_MARK})(?:[-_ ]?\d+)?")
_BEFORE = re.compile(rf"{_MARK}[-_ ](.+)")
_MASK_FOLDER = re.compile(rf"(?:[a-z]+[-_ ])?{_MARK}(?:tr|ts)?|ground[-_ ]truth")
_OWN_NAME = re.compile(r"[a-z].*\d{3}|\d{3}.*[a-z]")
_IMAGE = r"(?:images?|imgs?|originals?|scans?|frames?)"
_IMAGE_FOLDER = re.compile(rf"{_IMAGE}(?:tr|ts)?")  # the endings are those of nnU-Net
_IMAGE_MARK = re.compile(rf"^{_IMAGE}[-_ ]|[-_. ]+{_IMAGE}$")


def find_masks(paths: Collection[str]) -> set[str]:
    """`X_mask.png` beside `X` or `X_image`, and `masks/X.png` beside `images/X`. A lone `face_mask.png` is none."""
    if not any(map(_ANY_MARK.search, paths)):
        return set()
    images = {path: _folder_and_stem(path) for path in paths if may_be_image(path)}
    places, stems = set(images.values()), {stem for _, stem in images.values()}
    places |= {(folder, _IMAGE_MARK.sub("", stem)) for folder, stem in places}
    in_image_folders = {(route, stem) for folder, stem in places for route in _around(folder, _IMAGE_FOLDER)}

    def is_mask(folder: str, stem: str) -> bool:
        owners = [found[1] for pattern in (_AFTER, _BEFORE) if (found := pattern.fullmatch(stem))]
        for route in _around(folder, _MASK_FOLDER):
            if any((route, name) in in_image_folders for name in (stem, *owners)):
                return True
        # In another folder, only a name such as `ISIC_0000001` is surely the same image's. Classes reuse `1` or `face`.
        return any((folder, owner) in places or (owner in stems and _OWN_NAME.search(owner)) for owner in owners)

    return {path for path, place in images.items() if is_mask(*place)}


def about_masks(masks: Collection[str]) -> str:
    return f"{len(masks):,} masks are left out, such as {min(masks)!r}"


@lru_cache(maxsize=4096)
def _around(folder: str, kind: re.Pattern[str]) -> tuple[str, ...]:
    """The path, with `*` for a folder of that kind. So `images/cyst` and `masks/cyst` give the same."""
    names = folder.split("/")
    return tuple("/".join([*names[:at], "*", *names[at + 1 :]]) for at, it in enumerate(names) if kind.fullmatch(it))


def _folder_and_stem(path: str) -> tuple[str, str]:
    folder, _, name = path.lower().rpartition("/")
    return folder, name.removesuffix(suffix_of(name))

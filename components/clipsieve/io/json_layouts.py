"""The rows in a JSON document, in the layouts that data sets are published in."""

import re
from collections import defaultdict
from typing import Any

from clipsieve.io.files import suffix_of
from clipsieve.io.images import IMAGE_EXTENSIONS

_SPLIT_KEY = re.compile(r"train|val(?!ue)|test", re.IGNORECASE)


def has_image_extension(name: str) -> bool:
    return suffix_of(name)[1:] in IMAGE_EXTENSIONS


def rows_of_document(document: object) -> list[Any]:
    """A list is its own rows, and an object of no known layout is a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if document and all(map(has_image_extension, document)):
        # Such an object may as well give each file's class, split, box or checksum.
        are_phrases = 2 * sum(map(_is_phrase, document.values())) >= sum(map(bool, document.values())) > 0
        column = "caption" if are_phrases else "mapped label"
        entries = ((name, said if isinstance(said, dict) else {column: said}) for name, said in document.items())
        return [said | {"image": name} for name, said in entries]
    if document and all(_SPLIT_KEY.match(key) and _is_list_of(str, value) for key, value in document.items()):
        return [{"split": key, "image": name} for key, names in document.items() for name in names]
    lists = {key: value for key, value in document.items() if value and _is_list_of(dict, value)}
    images = lists.get("images", [])
    if images and "image_id" in lists.get("annotations", [{}])[0]:
        return _coco_rows(images, lists["annotations"], lists.get("categories", []))
    if images and "sentences" in images[0]:  # Karpathy's, whose `filepath` is only a folder
        return [{key: value for key, value in image.items() if key != "filepath"} for image in images]
    if any(map(_SPLIT_KEY.match, lists)):
        return [{"split": key} | row for key, rows in lists.items() for row in rows]
    if lists and not any(isinstance(value, str) and has_image_extension(value) for value in document.values()):
        return max(lists.values(), key=len)
    return [document]


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_phrase(value: object) -> bool:
    """Or a list of them, as texts or as objects. Chinese and Japanese have no spaces."""
    if isinstance(value, list):
        return any(isinstance(item, dict) or _is_phrase(item) for item in value)
    return isinstance(value, str) and (" " in value.strip() or not value.isascii())


def _coco_rows(images: list[dict], annotations: list[dict], categories: list[dict]) -> list[dict]:
    """A row for each image, with all its captions and the classes of all its objects."""
    names = {str(category.get("id")): category.get("name") for category in categories}
    said: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for annotation in annotations:
        image = said[str(annotation.get("image_id"))]
        if "caption" in annotation:
            image["caption"].append(annotation["caption"])
        if "category_id" in annotation:
            name = names.get(str(annotation["category_id"]), annotation["category_id"])
            image["label"] += [name] * (name not in image["label"])
    return [image | said[str(image.get("id"))] for image in images]

"""Notices a file of captions that no reader understood, so that the names of folders never stand in for it."""

import re
from collections.abc import Iterator, Mapping

from clipsieve.errors import UserError
from clipsieve.io.archives import Member, read_members
from clipsieve.io.files import suffix_of
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import open_table
from clipsieve.readers.labels import CLASS_LIST

NOT_CAPTIONS = ("readme", "license", "licence", CLASS_LIST)
FILES_SEARCHED, BYTES_SEARCHED = 32, 2**18

_NAME = re.compile(r"[\w.()-]+")
_SENTENCE = re.compile(r"[^\W\d]{2,}(?:,? [^\W\d]+){2,}")


def caption_lists(members: Mapping[str, Member]) -> Iterator[Member]:
    """Files that are called so, or that name several of the images and have a sentence for most of those."""
    images = {path.rpartition("/")[2] for path in members if may_be_image(path)}
    stems = (name.removesuffix(suffix_of(name)) for name in images)
    names = images | {stem for stem in stems if len(stem) > 3 and re.search(r"\d", stem)}
    others = sorted((path for path in members if not may_be_image(path)), key=lambda path: path.count("/"))
    for path in others[:FILES_SEARCHED]:
        name = path.rpartition("/")[2].lower()
        if name.startswith(NOT_CAPTIONS) or name.endswith((".md", ".py", ".pdf", ".html", ".ipynb")):
            continue
        text = _start_of(members[path])
        named = len(names.intersection(_NAME.findall(text)))
        if "caption" in name or (named > 1 and 2 * len(set(_SENTENCE.findall(text))) > named):
            yield members[path]


def _start_of(member: Member) -> str:
    if member.file.suffix == ".xlsx":
        try:
            rows = zip(*open_table(member.file, expect=()).sample.values(), strict=True)
        except UserError:
            return ""
        return "\n".join(map("\t".join, rows))
    start = member._replace(size=min(member.size, BYTES_SEARCHED))
    return read_members([start])[0].replace(b"\0", b"").decode(errors="ignore")  # the zeros are UTF-16's

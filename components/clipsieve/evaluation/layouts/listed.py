"""A split that is a plain list of image files, loose or in archives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clipsieve.evaluation.benchmark import Example
from clipsieve.io.archives import Member, members_identity, read_members
from clipsieve.io.files import Digest
from clipsieve.store.artifacts import key_of

IMAGES_PER_READ = 256


@dataclass(frozen=True)
class ListedSplit:
    listed: Sequence[Example]  # each one's locator is its place in `members`
    members: Sequence[Member]

    def identity(self, digest: Digest) -> str:
        return key_of(members_identity(self.members, digest), [(it.labels, it.captions) for it in self.listed])

    def examples(self) -> Iterator[Example]:
        return iter(self.listed)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        for start in range(0, len(locators), IMAGES_PER_READ):
            yield from read_members([self.members[int(it)] for it in locators[start : start + IMAGES_PER_READ]])

"""WebDataset shards: tar files in which the members of one sample share a base name."""

import json
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.data.pairs import Pair, Skipped, content_uid
from clipsieve.errors import UserError

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp")


@dataclass(frozen=True)
class TarShard:
    path: Path
    embedded = False

    @property
    def name(self) -> str:
        return str(self.path)

    def identity(self, digest: Callable[[Path], str]) -> str:
        return digest(self.path)

    def check(self) -> None:
        """Catch a cut download by its two ends, since walking every shard of a large pool takes minutes."""
        with self.path.open("rb") as stream:
            stream.seek(max(0, self.path.stat().st_size - 1024))
            if stream.read() != bytes(1024) or not tarfile.is_tarfile(self.path):
                self._samples()

    def count(self) -> int:
        return len(self._samples())

    def read(self) -> Iterator[Pair | Skipped]:
        for key, locators in self._samples().items():
            members = dict(zip(locators, self.fetch(list(locators.values())), strict=True))
            uid = json.loads(members.get("json", "{}")).get("uid")
            extension = next((it for it in IMAGE_EXTENSIONS if it in members), None)
            caption = members.get("txt", b"").decode(errors="replace").strip()
            if extension is None or not caption:
                yield Skipped(uid or f"{self.path.name}/{key}", "no caption" if extension else "no image")
            else:
                image = members[extension]
                yield Pair(uid or content_uid(image, caption), caption, image, locators[extension])

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        contents = []
        with self.path.open("rb") as stream:
            for locator in locators:
                offset, size = map(int, locator.split(":"))
                stream.seek(offset)
                contents.append(stream.read(size))
        return contents

    def _samples(self) -> dict[str, dict[str, str]]:
        """For each key, the locator of each of its members, by extension."""
        samples: dict[str, dict[str, str]] = defaultdict(dict)
        try:
            with tarfile.open(self.path, "r:") as archive:
                for member in archive:
                    if member.isfile():
                        key, _, extension = member.name.rpartition(".")
                        samples[key][extension.lower()] = f"{member.offset_data}:{member.size}"
                if archive.fileobj.read(1) != b"\0":  # tarfile takes a cut or garbled header for the end
                    raise tarfile.ReadError("it ends early")
        except tarfile.TarError as error:
            raise UserError(f"{self.name} is a damaged tar file ({error}); fetch it again, or remove it") from None
        return samples

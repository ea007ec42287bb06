"""ChestX-ray14 as the NIH publishes it: `images/`, one table of findings, and a list of the images in each split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.files import Digest
from clipsieve.io.tables import read_rows
from clipsieve.readers.labels import read_lines
from clipsieve.readers.records import Dataset, MissingFiles, Record, existing

TABLE_FILE = "Data_Entry_2017_v2020.csv"
LISTS = {"test": "test_list.txt", "train": "train_val_list.txt"}
FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia", "Pneumothorax"),
    *("Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening", "Hernia"),
)


def open_dataset(folder: Path) -> Dataset:
    existing(folder / TABLE_FILE)
    wanted = read_lines(existing(folder / LISTS["test"]))
    if absent := set(wanted) - {file.name for file in folder.glob("images/*")}:
        raise MissingFiles(
            f"{folder / 'images'} lacks {len(absent):,} test images, such as {min(absent)}; restore them"
        )
    splits = {name: FindingsSplit(folder, name) for name, file in LISTS.items() if (folder / file).is_file()}
    return Dataset("multilabel", splits)


@dataclass(frozen=True)
class FindingsSplit:
    """A locator is an image's name."""

    folder: Path
    name: str

    def identity(self, digest: Digest) -> str:
        listing = self.folder / LISTS[self.name]
        return digest(self.folder / TABLE_FILE, listing, *map(self._file, read_lines(listing)))

    def records(self) -> Iterator[Record]:
        table = self.folder / TABLE_FILE
        try:
            rows = {row["Image Index"]: row for row in read_rows(table)}
            for name in read_lines(self.folder / LISTS[self.name]):
                row = rows[name]
                findings = [finding for finding in row["Finding Labels"].split("|") if finding != "No Finding"]
                labels = [str(FINDINGS.index(finding)) for finding in findings]
                origin, patient = str(self._file(name)), row.get("Patient ID", "")
                yield Record(name, (), labels, split=self.name, group=patient, origin=origin, columns=row, locator=name)
        except (KeyError, ValueError) as error:
            raise UserError(f"{table} is not as published ({type(error).__name__}); download it again") from None

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return (self._file(name).read_bytes() for name in locators)

    def _file(self, name: str) -> Path:
        return self.folder / "images" / name

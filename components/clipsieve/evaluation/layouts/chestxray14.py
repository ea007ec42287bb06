"""ChestX-ray14 as the NIH publishes it: `images/`, one table of findings, and a list of the images in each split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents, Example, MissingFiles, existing
from clipsieve.evaluation.layouts.wording import read_lines
from clipsieve.io.files import Digest

TABLE_FILE = "Data_Entry_2017_v2020.csv"
LISTS = {"test": "test_list.txt", "train": "train_val_list.txt"}
FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia", "Pneumothorax"),
    *("Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening", "Hernia"),
)


def open_chestxray14(folder: Path) -> Contents:
    table = existing(folder / TABLE_FILE)
    wanted = read_lines(existing(folder / LISTS["test"]))
    if absent := set(wanted) - {it.name for it in folder.glob("images/*")}:
        raise MissingFiles(
            f"{folder / 'images'} lacks {len(absent):,} test images, such as {min(absent)}; restore them"
        )
    splits = {name: FindingsSplit(table, folder / file) for name, file in LISTS.items() if (folder / file).is_file()}
    return Contents("multilabel", splits)


@dataclass(frozen=True)
class FindingsSplit:
    table: Path
    listing: Path

    def identity(self, digest: Digest) -> str:
        return digest(self.table, self.listing, *map(self._file, read_lines(self.listing)))

    def examples(self) -> Iterator[Example]:
        try:
            table = pyarrow.csv.read_csv(self.table)
            findings = dict(zip(table["Image Index"].to_pylist(), table["Finding Labels"].to_pylist(), strict=True))
            for name in read_lines(self.listing):
                yield Example(
                    name, name, [FINDINGS.index(it) for it in findings[name].split("|") if it != "No Finding"]
                )
        except (KeyError, ValueError) as error:
            raise UserError(f"{self.table} is not as published ({type(error).__name__}); download it again") from None

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return (self._file(name).read_bytes() for name in locators)

    def _file(self, name: str) -> Path:
        return self.table.parent / "images" / name

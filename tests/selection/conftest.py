import pyarrow.parquet as pq
import pytest

import clipsieve


@pytest.fixture
def output():
    """Run until a stage, and read one of its tables as lists by column."""

    def read(settings, stage="select", file=None):
        folder = clipsieve.run(settings, until=stage)[stage].path
        files = [folder / (file or "subset.parquet")] if file or stage == "select" else sorted(folder.glob("*.parquet"))
        return pq.read_table(files).to_pydict()

    return read


@pytest.fixture
def dropped(output):
    def read(settings, file="dropped.parquet"):
        table = output(settings, "hygiene", file)
        return dict(zip(table["uid"], zip(table["reason"], table["detail"], strict=True), strict=True))

    return read

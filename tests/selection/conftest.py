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

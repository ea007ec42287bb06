"""The feature store gives the rows that were asked for, however they lie on disk."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clipsieve
import toy
from clipsieve.io import rows as row_files
from clipsieve.io.rows import row_file
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

ARRAY = np.arange(40 * 6, dtype=np.float16).reshape(40, 2, 3)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    np.save(folder / "array.npy", ARRAY)
    return row_file(folder, "array")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, len(ARRAY) - 1), min_size=1))
def test_rows_equal_numpys(stored, places):
    for order in (np.array(places), np.unique(places)):
        assert np.array_equal(stored.read(order), ARRAY[order])


def test_a_long_run_is_read_in_pieces(stored, monkeypatch):
    monkeypatch.setattr(row_files, "ROWS_PER_READ", 7)
    assert np.array_equal(stored.read(np.arange(3, 40)), ARRAY[3:])


def test_a_file_that_is_cut_short_is_an_error(tmp_path):
    np.save(tmp_path / "array.npy", ARRAY)
    file = row_file(tmp_path, "array")
    file.path.write_bytes(file.path.read_bytes()[:-1])
    with pytest.raises(OSError, match="cut short"):
        file.read(np.array([0, 39]))


def test_a_part_of_a_part_keeps_uids_and_features_together(stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(90, 5)
    pool = toy.write_embeddings(tmp_path / "by-column", uids, np.asfortranarray(image), text, per_shard=25)
    clipsieve.run(run := stored_run | {"pool.path": pool}, until="embed")
    whole = Job(load_settings(None, run)).features("pool")
    assert whole.uids.to_pylist() == sorted(uids)
    part = whole.only(np.arange(1, 90, 2)).only(np.array([30, 2, 11]))
    assert part.uids.to_pylist() == [sorted(uids)[row] for row in (5, 23, 61)]
    wanted = [uids.index(uid) for uid in part.uids.to_pylist()]
    assert np.array_equal(part.take(np.array([2, 0, 1]))[0], image[wanted][[2, 0, 1]])


def test_passes_in_disk_order_leave_no_trace_of_it(stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(4100, 5, width=48)  # more than two blocks
    image[::50], text[::50] = image[1::50], text[1::50]
    outputs = []
    for per_shard, order in ((1000, np.arange(4100)), (333, np.random.default_rng(0).permutation(4100))):
        folder = tmp_path / str(per_shard)
        pool = toy.write_embeddings(folder / "pool", [uids[row] for row in order], image[order], text[order], per_shard)
        target = toy.write_embeddings(folder / "target", *toy.clustered_embeddings(60, 6, width=48, topics=range(3)))
        results = clipsieve.run(stored_run | {"pool.path": pool, "target.path": target}, until="select")
        files = {"hygiene": "dropped.parquet", "score": "00000.parquet", "select": "subset.parquet"}
        outputs.append([pq.read_table(results[stage].path / file) for stage, file in files.items()])
    assert outputs[0] == outputs[1]
    assert all(len(table) >= 82 for table in outputs[0])

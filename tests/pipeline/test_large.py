"""What only a large pool needs, on a small one: tables in pieces, uids on disk, and passes that pods share."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clipsieve
import toy
from clipsieve.errors import ServiceError
from clipsieve.features import copies, uids
from clipsieve.features.uids import ABSENT, UidFile
from clipsieve.io import large_tables
from clipsieve.io.rows import read_rows, row_file
from clipsieve.methods import copies as hashing
from clipsieve.readers.formats import stored
from clipsieve.selection import choose, cover, hygiene
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.pairs import pairs_of
from clipsieve.stages.runner import run_part
from clipsieve.store import crew
from clipsieve.store.artifacts import Store

TEXTS = st.text("aAbé字", max_size=3)
QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=30)


def shrink(monkeypatch):
    monkeypatch.setattr(large_tables, "ROWS_PER_TABLE", 37)
    monkeypatch.setattr(uids, "FEWEST_AT_ONCE", 50)
    monkeypatch.setattr(crew, "PAIRS_PER_PIECE", 128)
    monkeypatch.setattr(copies, "SUSPECTS_PER_ROUND", 5)
    monkeypatch.setattr(hashing, "_ROWS_IN_CACHE", 41)


@pytest.fixture
def faulty_run(stored_run, tmp_path, monkeypatch):
    """A pool with exact repeats, duplicates, near-duplicates, swapped captions and unreadable pairs."""
    names, image, text = toy.clustered_embeddings(900, 5, width=48)
    image[::20], text[::20] = image[1::20], text[1::20]
    image[2::40], text[2::40] = image[3::40] + 0.002, text[3::40]
    text[5::10], image[7::300] = text[5::10][::-1].copy(), 0
    rows = np.concatenate([np.arange(900), np.arange(100, 200)])
    pool = toy.write_embeddings(tmp_path / "faulty", [names[row] for row in rows], image[rows], text[rows], 130)
    target = toy.write_embeddings(tmp_path / "aim", *toy.clustered_embeddings(60, 6, width=48, topics=range(4)))
    monkeypatch.setattr(hygiene, "SAMPLE", 500)
    monkeypatch.setattr(cover, "CELL", 64)
    monkeypatch.setattr(cover, "PAIRS_PER_PART", 100)
    return stored_run | {"pool.path": pool, "target.path": target, "select.fraction": 0.2}


def assert_same_tables(first, second):
    for stage, result in first.items():
        for file in result.path.glob("*.parquet"):
            theirs = pq.read_table(second[stage].path / file.name).to_pydict()
            for name, values in pq.read_table(file).to_pydict().items():
                assert theirs[name] == (pytest.approx(values, abs=1e-5) if name == "score" else values), (file, name)
        assert result.summary == second[stage].summary


def test_pieces_leave_no_trace(faulty_run, monkeypatch):
    faulty_run |= {"synthesize.pairs": 9, "synthesize.decoder": "nearest", "hygiene.target_holdout": 0.2}
    whole = clipsieve.run(faulty_run, until="select") | clipsieve.run(faulty_run, until="synthesize")
    assert whole["embed"].summary["pool"]["skipped"] == 103
    assert min(whole["hygiene"].summary["pool"][reason] for reason in ("duplicate", "caption_mismatch")) > 50
    shrink(monkeypatch)
    faulty_run |= {"workdir": "in pieces [1]=*"}
    in_pieces = clipsieve.run(faulty_run, until="select") | clipsieve.run(faulty_run, until="synthesize")
    assert_same_tables(whole, in_pieces)


@pytest.mark.parametrize("method", ["coverage", "k_center"])
def test_parts_leave_the_stage_nothing_to_read(faulty_run, monkeypatch, method):
    faulty_run |= {"select.method": method, "score.methods": []}
    alone = clipsieve.run(faulty_run, until="select")
    shrink(monkeypatch)
    faulty_run |= {"workdir": "shared"}
    for before, stage in (("embed", "hygiene"), ("score", "select")):
        job = Job(load_settings(None, faulty_run))
        assert DEFINITIONS[stage].pieces(job) == 8
        clipsieve.run(faulty_run, until=before)
        run_part(job, stage, 1, 3)
        pieces = set(Path("shared/artifacts/piece").iterdir())
        assert not job.find(stage)
        results = clipsieve.run(faulty_run, until=stage)
        assert set(Path("shared/artifacts/piece").iterdir()) == pieces
    assert_same_tables(alone, results)
    for other in ({}, {"select.method": "random"}):
        assert DEFINITIONS["select"].pieces(Job(load_settings(None, faulty_run | other))) == 0


def test_parts_that_run_at_once_share_every_pass(faulty_run, monkeypatch):
    faulty_run |= {"score.methods": [], "hygiene.target_holdout": 0.2}
    monkeypatch.setattr(cover, "PAIRS_PER_REGION", 50)
    alone, passes, share = clipsieve.run(faulty_run, until="select"), [], crew.Crew.map
    shrink(monkeypatch)
    monkeypatch.setattr(crew.Crew, "map", lambda *given: passes.append(len(given[2])) or share(*given))
    faulty_run |= {"workdir": "shared"}
    for before, stage in (("embed", "hygiene"), ("hygiene", "select")):
        clipsieve.run(faulty_run, until=before)
        passes.clear()
        with ThreadPoolExecutor(3) as pods:
            parts = [pods.submit(run_part, Job(load_settings(None, faulty_run)), stage, part, 3) for part in range(3)]
        assert [part.result() for part in parts] == [None] * 3
    assert min(passes) >= 3  # of select: no part waits while another does a whole region
    pieces = set(Path("shared/artifacts/piece").iterdir())
    assert_same_tables(alone, clipsieve.run(faulty_run, until="select"))
    assert set(Path("shared/artifacts/piece").iterdir()) == pieces


def test_a_part_does_nothing_that_would_be_lost(stored_run, monkeypatch):
    clipsieve.run(stored_run, until="score")
    monkeypatch.delattr(hygiene, "judge_pairs")
    monkeypatch.delattr(choose, "choose")
    for stage in ("hygiene", "select"):
        run_part(Job(load_settings(None, stored_run)), stage, 0, 2)
    shrink(monkeypatch)
    run_part(Job(load_settings(None, stored_run | {"select.method": "random"})), "select", 0, 2)
    assert not Path(stored_run["workdir"], "artifacts", "piece").exists()


@pytest.mark.parametrize("per_file", [300, 20, 2])
def test_splits_and_patients_are_found_however_the_files_are_cut(stored_run, tmp_path, per_file):
    names, image, text = toy.clustered_embeddings(300, 1)
    pool = toy.write_embeddings(tmp_path / "cut", names, image, text, per_file)
    table = pa.table({"uid": names, "text": names, "patient": np.arange(300) // 10, "use": [""] * 240 + ["test"] * 60})
    for number, file in enumerate(sorted(Path(pool).glob("*.parquet"))):
        pq.write_table(table.slice(number * per_file, per_file), file)
    shards = Job(load_settings(None, stored_run | {"pool.path": pool})).shards("pool")
    pairs = [pair for shard in shards for pair in shard.read()]
    assert [pair.uid for pair in pairs] == names[:240]
    assert len({pair.group for pair in pairs}) == 24


def test_many_small_files_are_joined_and_leave_no_trace(stored_run, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "FILES_PER_SHARD", 8)
    names, image, text = toy.clustered_embeddings(300, 1)
    image[7] = 0
    few, many = (toy.write_embeddings(tmp_path / str(size), names, image, text, size) for size in (300, 3))
    whole, run = clipsieve.run(stored_run | {"pool.path": few}, until="select"), stored_run | {"pool.path": many}
    in_files = clipsieve.run(run, until="select")
    assert whole.pop("embed").summary == in_files["embed"].summary
    assert_same_tables(whole, in_files)
    job = Job(load_settings(None, run))
    assert 4 < len(job.shards("pool")) < 30
    origins = dict(zip(*pairs_of(job).select(["uid", "origin"]).to_pydict().values(), strict=True))
    assert origins == {uid: f"row {row % 3 + 1} of {many}/{row // 3:05}.parquet" for row, uid in enumerate(names)}

    # A file of another precision keeps it, and the others are not copied again.
    np.savez(Path(many, "00050.npz"), toy_img=image[150:153].astype("f2"), toy_txt=text[150:153].astype("f2"))
    changed = Job(load_settings(None, run))
    assert 1 <= DEFINITIONS["embed"].pieces(changed) <= 3
    assert [len(it.files) for it in changed.shards("pool") if it.vectors()[0].dtype == "f2"] == [1]
    np.savez(Path(many, "00050.npz"), toy_img=image[:2], toy_txt=text[:2])
    with pytest.raises(clipsieve.UserError, match=r"00050\.npz has the shape"):
        clipsieve.run(run, until="embed")


def test_a_part_begins_with_its_own_pieces_and_none_is_done_twice(tmp_path):
    done, pieces = [], [(np.array([number]),) for number in range(7)]

    def doubled(values):
        done.append(int(values[0]))
        return [2 * values]

    for part in (1, 0):
        results = crew.Crew(Store(tmp_path), "key", part, 3).map(doubled, pieces)
        assert [int(values[0]) for (values,) in results] == list(range(0, 14, 2))
    assert done[:2] == [1, 4] and Counter(done) == Counter(range(7))


def test_parts_do_not_queue_for_the_pieces_of_those_that_never_came(tmp_path):
    def first_of_others(part):
        done, pieces = [], [(np.array([number]),) for number in range(32)]
        crew.Crew(Store(tmp_path), str(part), part, 8).map(lambda it: done.append(it[0]) or [it], pieces)
        return next(number for number in done if number % 8 > 3)

    assert len(set(map(first_of_others, range(4)))) > 2


@QUICK
@given(st.sets(TEXTS, min_size=1), st.lists(TEXTS), st.lists(st.integers(0, 99)), st.integers(1, 9))
def test_uids_on_disk_behave_as_a_list(tmp_path_factory, known, wanted, rows, group):
    stored, file = sorted(known), tmp_path_factory.mktemp("uids") / "index.parquet"
    pq.write_table(pa.table({"uid": stored}), file, row_group_size=group)
    index, rows = UidFile(file), np.array(rows, int) % len(stored)
    found = index.find(pa.chunked_array([wanted, stored], pa.string()))
    assert found.tolist() == [stored.index(uid) if uid in stored else ABSENT for uid in wanted + stored]
    each = index.take_each(np.array_split(rows, 3))
    assert [uid for some in each for uid in some.to_pylist()] == [stored[row] for row in rows]


def test_a_sort_that_spills_is_arrows_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(large_tables.ENGINE, "memory_limit", "48MB")
    digits = pa.array(np.random.default_rng(0).integers(10**18, size=1_200_000)).cast(pa.string())
    table = pa.table({"uid": pc.replace_substring(pc.replace_substring(digits, "1", "é"), "2", "字B")})
    tables = large_tables.sorted_tables(map(pa.table, table.to_batches(1000)), "uid", tmp_path)
    first = next(tables)
    assert list(tmp_path.glob("*/*"))
    assert pa.concat_tables([first, *tables]).cast(table.schema).equals(table.sort_by("uid"))
    assert not list(tmp_path.iterdir())
    monkeypatch.setitem(large_tables.ENGINE, "max_temp_directory_size", "1MB")  # as on a full disk
    with pytest.raises(ServiceError, match="no space left to sort in"):
        list(large_tables.sorted_tables(map(pa.table, table.to_batches(1000)), "uid", tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("second", [np.float16, np.float32])
def test_rows_are_read_across_files(tmp_path, second):
    arrays = {
        "first": np.arange(12, dtype=np.float16).reshape(6, 2),
        "second": -np.arange(12, dtype=second).reshape(6, 2),
    }
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    read = read_rows([row_file(tmp_path, name) for name in arrays], np.array([3, 2]), np.array([0, 2, 3, 4, 5]))
    assert np.array_equal(read, np.concatenate([arrays["first"][[0, 2, 3]], arrays["second"][4:]]))


def test_more_picks_never_take_less_work():
    members = np.full(16, 6000)
    sizes = [cover.largest_cell(np.full(16, picks), members) for picks in range(1, 700)]
    work = np.arange(1, 700) * np.array(sizes) ** 2
    assert (sizes[0], sizes[-1]) == (cover.CELL, cover.SMALL_CELL)
    assert (work >= 0.99 * np.maximum.accumulate(work)).all()

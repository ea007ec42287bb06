"""Pools and benchmarks are made from the same records."""

import json
from pathlib import Path

import numpy as np
import pytest

import pools
import toy
from clipsieve.readers.benchmarks.benchmark import checked_examples
from clipsieve.readers.benchmarks.named import find_benchmark
from clipsieve.readers.catalog import entries_named
from clipsieve.readers.formats import webdataset
from clipsieve.readers.pool import open_pool
from clipsieve.settings.load import settings_from
from evaluation.published_files import write_published

A, B = (image for image, _ in pools.samples(2))


@pytest.mark.parametrize(
    ("labels", "classes", "is_as_before"),
    [
        ([[1, 0], [0, 0]], ["a", "no finding"], True),
        ([[1, -1], [-1, 0]], ["a", "no finding"], False),
        ([[1.0, np.nan], [0, 0]], ["a", "no finding"], False),
        ([1.0, 0.0], ["b", "a"], True),
        ([True, False], ["b", "a"], False),
    ],
)
def test_a_pool_and_a_benchmark_read_an_array_of_labels_alike(labels, classes, is_as_before):
    pools.write_files("mine", {"classnames.txt": "a\nb"})
    arrays = {"images": np.zeros((2, 8, 8), np.uint8), "labels": np.array(labels)}
    np.savez("mine/set.npz", **{f"{split}_{name}": arrays[name] for split in ("train", "test") for name in arrays})
    (shard,) = pools.shards("mine/set.npz", templates=["{c}"])
    assert [pair.caption for pair in shard.read()] == classes
    assert ("relabelled" not in shard.identity(lambda *_: "")) == is_as_before

    benchmark = find_benchmark(settings_from({"evaluate.path": "mine"}), "set")
    names = [[benchmark.classes[label] for label in example.labels] for example in checked_examples(benchmark, "test")]
    assert [" and ".join(found) or "no finding" for found in names] == classes


def test_a_class_folder_whose_name_holds_tar_keeps_its_name():
    pools.write_files("mine", {"e.tarda/0.png": A, "e.coli/1.png": B})
    benchmark = find_benchmark(settings_from({"evaluate.path": "mine"}), "mine")
    captions = sorted(pair.caption for pair in pools.read("mine", templates=["{c}"])[0])
    assert captions == benchmark.classes == ["e.coli", "e.tarda"]


def test_a_record_says_where_it_is_from_and_what_else_is_known(tmp_path):
    about = {"caption": ["one", "two"], "split": "train", "site": "north"}
    toy.write_tar(tmp_path / "0.tar", [("a.png", A), ("a.json", json.dumps(about).encode())])
    (record,) = pools.shards("0.tar")[0].records()
    assert (record.captions, record.split, record.columns) == (["one", "two"], "train", about)
    assert (record.image, record.origin) == (A, f"a in {tmp_path / '0.tar'}")

    (record,) = pools.shards(pools.write_zip(tmp_path / "a.zip", {"b.png": B, "b.txt": "b"}))[0].records()
    assert record.origin == f"{tmp_path / 'a.zip'}/b.png"

    downloads = write_published(entries_named(["chestxray14"]), tmp_path / "downloads")
    record = next(find_benchmark(settings_from({"evaluate.downloads": downloads}), "chestxray14").test.records())
    assert (record.group, record.split, record.columns["Finding Labels"]) == ("1", "test", "No Finding")


def test_shards_are_scanned_for_their_splits_once_until_they_change(monkeypatch):
    def write(*splits):
        members = [
            (f"{n}.json", json.dumps({"text": split, "split": split}).encode()) for n, split in enumerate(splits)
        ]
        toy.write_tar(Path("0.tar"), [*members, *((f"{n}.png", A) for n in range(len(splits)))])

    settings = settings_from({"pool.path": "0.tar", "workdir": "work"})
    write("train", "test")
    first = open_pool(settings.pool, "pool", settings)
    with monkeypatch.context() as patch:
        patch.setattr(webdataset, "local_copy", lambda file: pytest.fail("the shard was scanned again"))
        assert open_pool(settings.pool, "pool", settings) == first
    write("train", "train")
    (changed,) = open_pool(settings.pool, "pool", settings)
    assert first[0].has_other_splits and not changed.has_other_splits

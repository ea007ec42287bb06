"""A split of an unknown name is never training data, wherever it is named."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pools
import toy
from clipsieve import UserError

IMAGES = [image for image, _ in pools.samples(10)]
SPLITS = ["train", "holdout", "external_test", "val", "test_internal", "eval", "site_b", "test"]


def table(folder, splits):
    rows = [(f"{n}.png", f"of {split}", split) for n, split in enumerate(splits)]
    files = {name: IMAGES[n] for n, (name, *_) in enumerate(rows)}
    return pools.write_files(folder, files | {"a.csv": pools.as_csv([("image", "caption", "split"), *rows])})


def table_for_each_row(folder, splits):
    for n, split in enumerate(splits):
        pools.write_files(folder, {f"{n}.png": IMAGES[n], f"{n}.csv": f"image,text,split\n{n}.png,of {split},{split}"})
    return folder


def parquet(folder, splits):
    folder.mkdir()
    rows = [{"image": IMAGES[n], "caption": f"of {split}", "split": split} for n, split in enumerate(splits)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=3)
    return folder


def stored(folder, splits):
    parquet(folder, splits)
    np.savez(folder / "a.npz", toy_img=np.eye(len(splits)), toy_txt=np.eye(len(splits)))
    return folder


def records(splits):
    for n, split in enumerate(splits):
        yield f"{n}.png", IMAGES[n]
        yield f"{n}.json", json.dumps({"caption": f"of {split}", "split": split}).encode()


def shard(folder, splits):
    toy.write_tar(folder / "0.tar", list(records(splits)))
    return folder


def compressed_shard(folder, splits):
    pools.compress(shard(folder, splits) / "0.tar", ".gz", "gzip")
    return folder


def record_files(folder, splits):
    return pools.write_files(folder, records(splits))


def captioned(splits):
    for n, split in enumerate(splits):
        yield from ((f"{split}/0.png", IMAGES[n]), (f"{split}/0.txt", f"of {split}"))


def folders(folder, splits):
    return pools.write_files(folder, captioned(splits))


def zipped_folders(folder, splits):
    return pools.write_zip(folder / "a.zip", captioned(splits))


def named_tables(folder, splits):
    for n, split in enumerate(splits):
        pools.write_files(folder, {f"images/{n}.png": IMAGES[n], f"{split}.csv": f"image,text\n{n}.png,of {split}"})
    return folder


IN_ROWS = [table, table_for_each_row, parquet, stored, shard, compressed_shard, record_files]


def captions(path, role="pool", **settings):
    settings |= {"embeddings": "toy"} if Path(path, "a.npz").exists() else {}
    pairs, skipped = pools.read(path, role, **settings)
    assert not skipped
    return sorted(pair.caption.removeprefix("of ") for pair in pairs)


@pytest.mark.parametrize("write", [*IN_ROWS, folders, zipped_folders, named_tables])
def test_an_unknown_split_is_read_only_on_request(tmp_path, write):
    path = write(tmp_path / "data", SPLITS)
    assert captions(path) == ["train"]
    assert captions(path, "target") == (["train", "val"] if write is table_for_each_row else ["val"])
    assert captions(path, split="test") == ["test"]
    assert captions(path, split="train+unknown") == sorted(set(SPLITS) - {"val", "test"})


@pytest.mark.parametrize("write", [*IN_ROWS, folders])
def test_data_with_no_training_split_says_so(tmp_path, write):
    with pytest.raises(UserError, match=r"only other splits \(unknown: .*pool\.split=train\+unknown"):
        captions(write(tmp_path / "data", ["holdout", "eval"]))


@pytest.mark.parametrize(("write", "settings"), [(parquet, {}), (stored, {"embeddings": "toy"}), (shard, {})])
def test_features_of_a_whole_file_are_reused_only_if_no_row_is_left_out(tmp_path, write, settings):
    for name, splits, is_reused in (("clean", ["train", ""], True), ("mixed", ["train", "holdout"], False)):
        (found,) = pools.shards(write(tmp_path / name, splits), **settings)
        whole = {parquet: "# range(0, 1) ('train',)", stored: "# # toy", shard: "#"}[write]
        assert (found.identity(lambda *_: "#") == whole) == is_reused


def test_a_known_split_may_be_typed_loosely(tmp_path):
    typed = ["Train.", "\uff54rain"]
    assert captions(table(tmp_path / "data", [*typed, "Test."])) == typed


def test_stored_vectors_stay_with_their_rows(tmp_path):
    (found,) = pools.shards(stored(tmp_path / "data", ["eval", "train", "test", "train"]), embeddings="toy")
    assert [side.argmax(1).tolist() for side in found.vectors()] == [[1, 3], [1, 3]]


def test_a_split_field_that_the_first_samples_lack_is_heeded_too():
    plain = [member for n in range(40) for member in ((f"a{n}.png", IMAGES[0]), (f"a{n}.txt", b"plain"))]
    toy.write_tar(Path("a.tar"), [*plain, *records(["holdout"])])
    pairs, skipped = pools.read("a.tar")
    assert (len(pairs), skipped) == (40, [("0", "its record names another split")])


def test_rows_that_point_into_a_held_out_folder_are_left_out():
    rows = "image,text\ntrain/0.png,train\nholdout/0.png,holdout\n"
    pools.write_files("data", {"train/0.png": IMAGES[0], "holdout/0.png": IMAGES[1], "tables/a.csv": rows})
    assert captions("data", images="data") == ["train"]


def test_held_out_data_beside_a_split_is_no_target(tmp_path):
    folders(tmp_path / "data", ["train", "holdout", "val_external", "examples"])
    with pytest.raises(UserError, match="test data"):
        pools.shards("data/holdout", "target")
    assert [captions(f"data/{name}", "target") for name in ("val_external", "examples")] == [
        ["val_external"],
        ["examples"],
    ]


def test_what_only_looks_like_a_split_is_read(tmp_path):
    pools.write_files("classes", {f"{name}/0.png": IMAGES[0] for name in ("test_tube", "train", "truck")})
    assert captions("classes", templates=["{c}"]) == ["test tube", "train", "truck"]
    assert captions(named_tables(tmp_path / "rest", ["part-00001", "val"])) == ["part-00001"]
    assert captions(pools.write_zip(tmp_path / "eval.zip", captioned(["a"])), "target") == ["a"]

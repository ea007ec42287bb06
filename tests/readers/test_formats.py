"""Every format gives the same pairs, under the same uids."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pools
import toy
from clipsieve import UserError
from clipsieve.io.images import decode_image
from clipsieve.readers.formats import listed
from clipsieve.readers.pairs import content_uid

PAIRS = pools.samples(8)


@pytest.mark.parametrize("write", pools.FORMATS)
def test_each_format_gives_the_same_pairs_and_uids(tmp_path, write):
    pairs, skipped = pools.read(write(tmp_path / "pool", PAIRS))
    assert not skipped
    assert sorted((it.image, it.caption, it.uid) for it in pairs) == sorted((*it, content_uid(*it)) for it in PAIRS)


@pytest.mark.parametrize("write", [it for it in pools.FORMATS if it is not pools.open_clip_table])
def test_an_identity_follows_the_pairs_and_not_their_place(tmp_path, write):
    path = Path(write(tmp_path / "a", PAIRS))
    shutil.copytree(tmp_path / "a", tmp_path / "moved [1]")
    assert pools.identities(path) == pools.identities(tmp_path / "moved [1]" / path.relative_to(tmp_path / "a"))
    for name, first in (("image", (toy.colour_image("red", 77), PAIRS[0][1])), ("caption", (PAIRS[0][0], "other"))):
        assert pools.identities(write(tmp_path / name, [first, *PAIRS[1:]])) != pools.identities(path)


captions = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), min_size=1, max_size=30)


@settings(max_examples=60)
@given(st.sampled_from(pools.FORMATS), st.lists(captions.map(str.strip).filter(bool), min_size=2, max_size=7))
def test_any_caption_comes_back_with_its_own_image(tmp_path_factory, write, texts):
    pairs = [(image, text) for (image, _), text in zip(PAIRS, texts, strict=False)]
    assert pools.contents(write(tmp_path_factory.mktemp("pool") / "pool", pairs)) == sorted(pairs)


def test_a_glob_a_range_and_a_home_folder(tmp_path, monkeypatch):
    pools.webdataset(tmp_path / "pool", pools.samples(15))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [len(pools.shards(it)) for it in ("pool/*[01].tar", "pool/{00001..00002}.tar", "~/pool")] == [2, 2, 3]
    with pytest.raises(UserError, match=r"00003\.tar does not exist"):
        pools.shards("pool/{00000..00003}.tar")


@pytest.mark.parametrize("change", ["append", "insert", "remove", "edit"])
def test_a_change_to_a_long_table_leaves_most_shards_as_they_were(tmp_path, monkeypatch, change):
    monkeypatch.setattr(listed, "FEWEST_RECORDS", 4)
    monkeypatch.setattr(listed, "ONE_END_IN", 16)
    pools.write_files(tmp_path, {f"{n}.png": PAIRS[0][0] for n in range(401)})
    rows = [(f"{n}.png", f"caption {n}") for n in range(400)]
    new = [("400.png", "new")]
    changed = {"append": rows + new, "insert": new + rows, "remove": rows[1:], "edit": [("0.png", "new"), *rows[1:]]}
    pools.write_files(tmp_path, {"a.csv": pools.as_csv([("image", "caption"), *rows])})
    pools.write_files(tmp_path, {"b.csv": pools.as_csv([("image", "caption"), *changed[change]])})
    before, after = pools.identities("a.csv"), pools.identities("b.csv")
    assert len(before) > 10
    assert 1 <= len(after - before) <= 2


def test_settings_that_change_the_pairs_change_the_identity(tmp_path):
    path = pools.webdataset(tmp_path / "pool", PAIRS[:5])
    choices = ({}, {"uid_column": "id"}, {"templates": ["a"]}, {"templates": ["b"]}, {"encoding": "cp1252"})
    assert len(set().union(*(pools.identities(path, **it) for it in choices))) == len(choices)


def class_folders(folder, *classes):
    return pools.write_files(folder, {f"{name}/{n}.png": PAIRS[n][0] for n, name in enumerate(classes)})


def captions_of(path, role="pool", **settings):
    return sorted(pair.caption for pair in pools.read(path, role, **settings)[0])


def test_a_folder_for_each_class(tmp_path):
    folder = class_folders(tmp_path / "pool", "basal_cell", "train")
    assert captions_of(folder) == ["an image of basal cell", "an image of train"]
    assert captions_of(folder, templates=["{c}, {0}"], class_names={"train": "rail"}) == [
        "basal cell, {0}",
        "rail, {0}",
    ]
    assert captions_of(folder / "basal_cell", templates=["a {c}"]) == ["a basal cell"]


def test_folders_that_name_no_class_are_refused(tmp_path):
    nested = class_folders(tmp_path / "nested", "colon/benign", "colon/cancer", "lung/benign")
    for folder, fix in ((nested, "class_level"), (class_folders("numbered", "0", "1"), "class_names")):
        with pytest.raises(UserError, match=fix):
            pools.shards(folder)
    with pytest.raises(UserError, match="have no captions"):
        pools.shards(class_folders("flat", "images", "images"))
    assert captions_of(nested, class_level=2, templates=["{c}"]) == ["benign", "benign", "cancer"]
    assert captions_of("numbered", class_names=["no", "yes"], templates=["{c}"]) == ["no", "yes"]


def test_a_table_with_unknown_columns_is_not_passed_over_for_folder_names(tmp_path):
    folder = pools.write_files(class_folders(tmp_path / "pool", "a", "b"), {"x.csv": "Bild,Befund\na/0.png,normal\n"})
    with pytest.raises(UserError, match=r"'Bild', 'Befund'.*pool\.image_column"):
        pools.shards(folder)
    assert captions_of(folder, image_column="bild", caption_column="BEFUND") == ["normal"]


def test_captions_come_before_classes_and_no_table_of_a_series_is_passed_over(tmp_path):
    pools.write_files("a", {"0.png": PAIRS[0][0], "0.txt": "written", "x.csv": "file,label\n0.png,cyst"})
    assert (captions_of("a"), captions_of("a", templates=["{c}"])) == (["written"], ["cyst"])
    pools.write_files("a", {"part1.csv": "file,text\n0.png,a", "part2.csv": "0.png,b"})
    pools.write_zip(tmp_path / "b.zip", {"x/0.png": PAIRS[0][0], "y/0.png": PAIRS[1][0], "metadata.csv": ""})
    for path, named in (("a", "part2.csv has no image column"), ("b.zip", "unpack it")):
        with pytest.raises(UserError, match=named):
            pools.shards(path)


def test_a_folder_is_a_split_or_not_by_what_is_around_it():
    class_folders("data/val", "train", "truck")
    assert captions_of("data/val", "target", templates=["{c}"]) == ["train", "truck"]
    for folder in ("data/test", "mine/test"):
        pools.write_files(folder, {"0.png": PAIRS[0][0], "a.csv": "file,text\n0.png,a"})
    assert captions_of("mine/test/a.csv", "target") == ["a"]
    with pytest.raises(UserError, match="test data"):
        pools.shards("data/test/a.csv", "target")


def test_tables_and_shards_of_classes(tmp_path):
    table = pa.table({"image": [{"bytes": it, "path": ""} for it, _ in PAIRS[:3]], "label": [1, 0, -1]})
    about = {"info": {"features": {"label": {"names": ["cyst", "mass"], "_type": "ClassLabel"}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), "a.parquet")
    assert captions_of("a.parquet") == ["an image of cyst", "an image of mass"]
    pools.write_files(
        "nih", {"0.png": PAIRS[0][0], "a.csv": "Image Index,Finding Labels\n0.png,Mass|Pleural_Thickening"}
    )
    assert captions_of("nih") == ["an image of Mass and Pleural Thickening"]
    toy.write_benchmark(tmp_path / "colours", count=2)
    shutil.move("colours/test", "colours/val")
    assert captions_of("colours", "target") == ["an image of green", "an image of red"]


@pytest.mark.parametrize("size", [(8, 8), (8, 8, 3)])
def test_medmnist_gives_train_to_the_pool_and_val_to_the_target(size):
    arrays = pools.medmnist("own.npz", {"train": [[0], [1], [1]], "val": [[1]], "test": [[0]]}, size)
    for role, split in (("pool", "train"), ("target", "val")):
        pairs, _ = pools.read("own.npz", role, class_names=["a", "b"], templates=["{c}"])
        assert [it.caption for it in pairs] == ["ab"[label] for (label,) in arrays[f"{split}_labels"]]
        pixels = np.asarray(decode_image(pairs[0].image))
        assert (pixels == arrays[f"{split}_images"][0].reshape(8, 8, -1)).all()
    with pytest.raises(UserError, match="class_names"):
        pools.shards("own.npz", class_names=["a"])


def test_medmnist_with_several_labels_an_image():
    pools.medmnist("own.npz", {"train": [[0, 0, 0], [1, 0, 1]]})
    assert captions_of("own.npz", class_names=["a", "b", "c"], templates=["{c}"]) == ["a and c", "no finding"]


def test_published_medmnist_files_need_no_settings(shared_data):
    for role, count in (("pool", 546), ("target", 78)):
        found = captions_of(shared_data / "formats" / "breastmnist.npz", role)
        assert len(found) == count
        assert any("malignant" in it for it in found)


def split_folders(folder):
    return class_folders(folder, "Training/a", "Training/b", "valid/c", "valid/d", "Testing/e", "Testing/f")


def split_table(folder):
    rows = zip((f"{n}.png" for n in range(6)), "abcdef", ["train"] * 2 + ["Val"] * 2 + ["TEST"] * 2, strict=True)
    files = {f"{n}.png": PAIRS[n][0] for n in range(6)}
    return pools.write_files(folder, files | {"all.csv": pools.as_csv([("image", "label", "Split"), *rows])})


def split_parquet(folder):
    splits = ["train"] * 2 + ["validation"] * 2 + ["test"] * 2
    table = pa.table({"jpg": [it for it, _ in PAIRS[:6]], "label": list("abcdef"), "split": splits})
    pq.write_table(table, f"{folder}.parquet", row_group_size=3)
    return f"{folder}.parquet"


def split_zip(folder):
    files = {str(it.relative_to(folder)): it.read_bytes() for it in split_folders(folder).rglob("*.png")}
    return pools.write_zip(folder.with_suffix(".zip"), files)


@pytest.mark.parametrize("write", [split_folders, split_table, split_parquet, split_zip])
def test_a_test_split_is_never_a_target_and_a_pool_only_on_request(tmp_path, write):
    path = write(tmp_path / "data")
    asked = [("pool", None), ("target", None), ("target", "train"), ("pool", "train+val"), ("pool", "test")]
    found = ["".join(captions_of(path, role, split=split, templates=["{c}"])) for role, split in asked]
    assert found == ["ab", "cd", "ab", "abcd", "ef"]
    with pytest.raises(UserError, match="is test data"):
        pools.shards(path, "target", split="test")


@pytest.mark.parametrize("path", ["colours", "colours/test", "colours/test/0.tar", "colours/*/*.tar"])
def test_a_benchmarks_test_shards_are_no_target(tmp_path, path):
    toy.write_benchmark(tmp_path / "colours", count=2)
    with pytest.raises(UserError, match="test data"):
        pools.shards(path, "target")


def test_a_benchmarks_validation_split_is_a_target(tmp_path, command):
    toy.write_benchmark(tmp_path / "sets" / "colours", count=6)
    shutil.copytree("sets/colours/test", "sets/colours/val")
    done = command("inspect", "benchmark:colours/val", "--target", "--json", settings={"evaluate.path": "sets"})
    assert json.loads(done.out)["items"] == 6


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda: Path("pool/00000.npz").unlink(), "no .npz"),
        (lambda: Path("pool/00000.npz").write_bytes(b"PK"), "00000.npz is damaged"),
        (lambda: Path("pool/00000.parquet").write_bytes(b"PAR1"), "00000.parquet is damaged"),
        (lambda: np.savez("pool/00000.npz", l14_img=np.ones((5, 2))), "no array toy_img .it has l14_img"),
        (lambda: np.savez("pool/00000.npz", toy_img=np.ones((4, 2))), "but its table has 5 rows"),
        (lambda: pq.write_table(pa.table({"uid": list("abcde")}), "pool/00000.parquet"), "no caption column"),
    ],
)
def test_faults_in_stored_embeddings_are_named(tmp_path, damage, named):
    toy.write_embeddings(tmp_path / "pool", *toy.clustered_embeddings(5, seed=0))
    damage()
    with pytest.raises(UserError, match=named):
        pools.shards("pool", embeddings="toy")


def test_stored_embeddings_without_uids_get_some_that_survive_resharding(tmp_path):
    _, image, text = toy.clustered_embeddings(6, seed=0)
    for name, per_shard in (("a", 2), ("b", 6)):
        toy.write_embeddings(tmp_path / name, [None] * 6, image, text, per_shard)
    first, second = ({it.uid for it in pools.read(name, embeddings="toy")[0]} for name in "ab")
    assert first == second
    assert len(first) == 6


def test_opening_shards_or_a_text_table_imports_nothing_heavy(tmp_path):
    paths = [str(write(tmp_path / write.__name__, PAIRS)) for write in (pools.webdataset, pools.roco)]
    code = f"""
import sys
from clipsieve.readers.pool import Source, open_pool
[open_pool(Source(path=path), "pool") for path in {paths}]
print([name for name in ("torch", "pyarrow", "pydicom", "fsspec") if name in sys.modules])"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"

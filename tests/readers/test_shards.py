"""WebDataset shards with awkward keys, orders and damage."""

import json
import os
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pools
import toy
from clipsieve import UserError
from clipsieve.readers.pairs import NOT_DOWNLOADED
from clipsieve.versioning.subset_files import write_shards

PAIRS = pools.samples(40)
A, B, C = (image for image, _ in PAIRS[:3])


def tar(members, name="a.tar"):
    toy.write_tar(Path(name), members)
    return Path(name)


def test_ids_with_dots_survive_an_export_that_webdataset_reads():
    import webdataset

    names = {"fig.1.jpg": A, "fig.2.jpg": B, "v1.0/a b.nii_45.png": C}
    pools.write_files("pool", names | {f"{name[:-4]}.txt": name for name in names})
    pairs, _ = pools.read("pool")
    assert write_shards(Path("out"), pairs, lambda pair: {"rank": 1}, per_shard=2) == 3
    again, _ = pools.read("out")
    assert [(it.uid, it.name, it.caption, it.image) for it in again] == [
        (it.uid, name, name, names[name]) for it, name in zip(pairs, names, strict=True)
    ]
    stock = webdataset.WebDataset("out/{00000..00001}.tar", shardshuffle=False)
    assert [(json.loads(it["json"])["original_id"], it["png"]) for it in stock] == list(names.items())


@given(st.lists(st.text("ab1. /", max_size=5), min_size=1, max_size=6, unique=True), st.randoms())
def test_members_pair_up_under_any_keys_in_any_order(tmp_path_factory, keys, random):
    keys = list({f"k{key}".replace("/", "x/x") for key in keys})
    members = [
        it
        for key, (image, text) in zip(keys, PAIRS, strict=False)
        for it in ((f"{key}.JPG", image), (f"{key}.txt", text.encode()))
    ]
    random.shuffle(members)
    assert pools.contents(tar(members, tmp_path_factory.mktemp("pool") / "a.tar")) == sorted(PAIRS[: len(keys)])


def test_all_images_may_come_before_the_first_caption():
    pairs = PAIRS * 2
    members = [(f"{n}.png", it) for n, (it, _) in enumerate(pairs)]
    assert pools.contents(tar(members + [(f"{n}.txt", it.encode()) for n, (_, it) in enumerate(pairs)])) == sorted(
        pairs
    )


def test_one_key_in_two_shards_is_two_pairs_and_only_the_chosen_is_written():
    for number, image in enumerate((A, B)):
        tar([("000000000.jpg", image), ("000000000.txt", b"same")], f"pool/{number}.tar")
    first, second = pools.read("pool")[0]
    assert first.uid != second.uid
    write_shards(Path("out"), [second])
    assert pools.contents("out") == [(B, "same")]


def test_shards_joined_by_cat_keep_all_their_pairs():
    parts = [tar([("0.jpg", image), ("0.txt", text)]).read_bytes() for image, text in ((A, b"a"), (B, b"b"))]
    Path("a.tar").write_bytes(b"".join(parts))
    assert pools.contents("a.tar") == sorted([(A, "a"), (B, "b")])


@pytest.mark.parametrize("order", ["jjtt", "jjt", "j-tjt"])
def test_a_repeated_key_that_could_swap_captions_is_skipped(order):
    members = {"j": ("0.jpg", A), "t": ("0.txt", b"a"), "-": ("1.jpg", B)}
    pairs, skipped = pools.read(tar([("2.jpg", C), ("2.txt", b"c"), *map(members.get, order)]))
    assert [it.caption for it in pairs] == ["c"]
    assert skipped[:2] == [("0", "members of several samples share one name")] * 2


def test_unknown_extensions_are_listed_and_can_be_named():
    tar([("0.input.jpg", A), ("0.target.jpg", B), ("0.outputs.txt", b"a")])
    with pytest.raises(UserError, match=r"input\.jpg, target\.jpg, outputs\.txt.*pool\.image_column"):
        pools.shards("a.tar")
    assert pools.contents("a.tar", image_column="input.jpg", caption_column="outputs.txt") == [(A, "a")]


def test_each_sample_is_a_pair_or_is_skipped_for_a_reason():
    members = [("a.jpg", A), ("a.json", b'{"UID": 7, "Caption": "a"}'), ("a.mask.png", B), ("._a.jpg", b"")]
    members += [("b.jpg", B), ("c.txt", b"c"), ("d.jpg", B), ("d.txt", b"\xe9"), ("e.jpg", B), ("e.json", b"{")]
    pairs, skipped = pools.read(tar(members))
    assert [(it.uid, it.caption, it.image) for it in pairs] == [("7", "a", A)]
    reasons = ["no caption", "no image", "caption is not valid text", "JSON record is damaged"]
    assert skipped == list(zip("bcde", reasons, strict=True))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_hard_links_are_read(mode):
    pools.write_files("files", {"0.png": A, "0.txt": "a", "1.txt": "b"})
    os.link("files/0.png", "files/1.png")
    with tarfile.open(name := "a.tar" if mode == "w" else "a.tgz", mode) as archive:
        archive.add("files", ".")
    assert pools.contents(name) == [(A, "a"), (A, "b")]


@pytest.mark.parametrize("mode", ["webdataset", "files"])
def test_failed_downloads_are_listed(mode):
    members = [("000.jpg", A), ("000.txt", b"a"), ("002.jpg", B), ("002.txt", b"b")]
    tar(members, "pool/00000.tar") if mode == "webdataset" else pools.write_files("pool/00000", members)
    table = {"key": ["002", "001", "000"], "uid": list("xyz"), "caption": list("bca"), "url": ["u"] * 3}
    pq.write_table(pa.table(table), "pool/00000.parquet")
    pairs, skipped = pools.read("pool")
    assert ([it.caption for it in pairs], skipped) == (["a", "b"], [("y", NOT_DOWNLOADED)])


@given(st.data())
def test_a_cut_shard_is_refused_on_opening_wherever_the_cut(tmp_path_factory, data):
    folder = Path(pools.webdataset(tmp_path_factory.mktemp("pool"), PAIRS[:25]))
    whole = (last := folder / "00004.tar").read_bytes()
    end = len(whole.rstrip(b"\0"))
    last.write_bytes(whole[: data.draw(st.integers(0, end) | st.integers(0, end // 512 + 1).map(lambda it: it * 512))])
    with pytest.raises(UserError, match=r"00004\.tar is damaged"):
        pools.shards(folder)


def test_a_garbled_header_loses_no_pair_in_silence():
    whole = tar([("0.jpg", A), ("0.txt", b"a"), ("1.jpg", B), ("1.txt", b"b")]).read_bytes()
    Path("a.tar").write_bytes(whole.replace(b"1.jpg", b"?????"))
    with pytest.raises(UserError, match=r"a\.tar is damaged.* at byte"):
        pools.read("a.tar")

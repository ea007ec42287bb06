"""Tables as people save them, and the images that they name."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pools
from clipsieve import UserError

IMAGES = [image for image, _ in pools.samples(3)]
CAPTIONS = ['Größe: 5", left; right', "two\nlines", "007"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pools.write_files(tmp_path_factory.mktemp("tables"), {f"é/{n}.png": it for n, it in enumerate(IMAGES)})


@given(
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    above=st.sampled_from([[], [["Export of image, caption"], []], [["Caption", "", ""], ["", "", ""]]]),
    header=st.sampled_from(
        [("uid", "image", "caption"), (" UID", "File Name ", "TEXT"), ("Uid", "image-path", "Text")]
    ),
    order=st.permutations(range(3)),
    padding=st.sampled_from([[], [""], ["", ""]]),
    gap=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_a_spreadsheets_table_reads_as_a_clean_one(folder, separator, ending, mark, above, header, order, padding, gap):
    rows = [header, *((f"00{n}", f"é\\{n}.png", text) for n, text in enumerate(CAPTIONS))]
    rows = [[*padding, *(row[it] for it in order), *padding] for row in rows]
    text = pools.as_csv([*above, *rows[:2], *gap, *rows[2:], *gap], delimiter=separator, lineterminator=ending)
    pairs, skipped = pools.read(pools.write_files(folder, {"a.csv": mark + text}) / "a.csv")
    assert not skipped
    assert [(it.uid, it.image, it.caption) for it in pairs] == [(f"00{n}", IMAGES[n], CAPTIONS[n]) for n in range(3)]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.csv", "Title\nimage,caption\né/0.png,a\né/1.png,b, c\n", "line 4 .* 3 cells under 2"),
        ("a.csv", 'image,caption\né/0.png,"open\né/1.png,b\n', "line 2 .* stray quote"),
        ("a.csv", "image,caption\né/0.png,a\n".encode("cp1252"), "not UTF-8.*encoding"),
        ("a.csv", "image,caption\n0.png,a\n".encode("utf-16"), "not UTF-8.*encoding"),
        ("a.csv", "image,Caption,CAPTION\né/0.png,a,b\n", "2 columns called caption"),
        ("a.csv", "é/0.png,a\n", "no image column"),
        ("a.csv", "image,notes\né/0.png,a\n", "no caption column.*'notes'.*pool.caption_column"),
        ("a.csv", "image,caption\n", "holds no pairs"),
        ("a.csv", "", "no image column"),
        ("a.csv", "image,caption\ngone.png,a\n", "image is missing: 1, with `image` as the image column.*pool.images"),
        ("a.jsonl", '{"image": "é/0.png", "text": "a"}\n\n{"image": \n', "line 3 .* not JSON"),
        ("a.jsonl", "3\n", "line 1 .* no object"),
        ("a.xlsx", "PK", "save the sheet as CSV"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(folder, name, content, named):
    with pytest.raises(UserError, match=named):
        pools.shards(pools.write_files(folder, {name: content}) / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8"])
def test_the_encoding_can_be_set(folder, encoding):
    pools.write_files(folder, {"a.csv": "image;caption\né/0.png;Größe".encode(encoding)})
    assert pools.contents(folder / "a.csv", encoding=encoding) == [(IMAGES[0], "Größe")]


def test_quotes_in_an_unquoted_tsv_are_text(folder):
    pools.write_files(folder, {"a.tsv": 'image\ttext\né/0.png\t"Halo" sign\né/1.png\t"open\né/2.png\tc\n'})
    assert [it.caption for it in pools.read(folder / "a.tsv")[0]] == ['"Halo" sign', '"open', "c"]


def test_every_row_is_a_pair_or_is_skipped_for_a_reason(folder):
    os.mkfifo(folder / "pipe.png")
    cells = ["é/0.png", "gone.png", "", "pipe.png", "é", "x" * 5000, "a\0b", "https://u:secret@host.invalid/a.png"]
    rows = [{"Image": cell, "text": "a"} for cell in cells]
    rows += [{"image": "é/1.png", "text": text} for text in (None, " ", "\ud800", "x" * 70_000)]
    pairs, skipped = pools.read(pools.write_files(folder, {"a.jsonl": pools.as_jsonl(rows)}) / "a.jsonl")
    assert len(pairs) == 1
    assert [reason for _, reason in skipped] == [
        *("image is missing", "no image", *["image is missing"] * 4, "image is a link, not a file"),
        *("no caption", "no caption", "caption is not valid text", "caption is over the length limit"),
    ]
    assert "secret" not in str(skipped)


def test_a_missing_image_never_finds_a_namesake():
    files = {"0.png": IMAGES[0], "masks/1.png": IMAGES[1], "a.csv": "image,text\n0.png,a\n1.png,b"}
    pairs, skipped = pools.read(pools.write_files("pool", files))
    assert ([it.caption for it in pairs], skipped) == (["a"], [("1.png", "image is missing")])


def test_a_name_that_two_images_have_is_refused_until_the_folder_is_given():
    pools.write_files("pool", {"scans/0.png": IMAGES[0], "masks/0.png": IMAGES[1], "a.csv": "id,text\n0,a"})
    with pytest.raises(UserError, match=r"`id` in row 1 of .* fits an image in .*masks and one in .*scans"):
        pools.shards("pool")
    assert pools.contents("pool", images="pool/scans") == [(IMAGES[0], "a")]


@pytest.mark.parametrize("cell", ["pool/scans/0.png", "/old/place/scans/0.png", r"C:\Users\me\scans\0.png"])
def test_paths_from_the_current_folder_or_from_another_machine(cell):
    pools.write_files("pool", {"scans/0.png": IMAGES[0], "masks/0.png": IMAGES[1], "a.csv": f"image,text\n{cell},a"})
    assert pools.contents("pool/a.csv") == [(IMAGES[0], "a")]


def test_rows_that_point_into_a_test_folder_are_left_out():
    files = {f"{split}/0.png": image for split, image in zip(("train", "val", "test"), IMAGES, strict=True)}
    table = pools.as_csv([("image", "text"), *((name, name[:-6]) for name in files)])
    assert [it.caption for it in pools.read(pools.write_files("pool", files | {"a.csv": table}))[0]] == ["train", "val"]


def test_a_workdir_or_a_loop_of_links_within_the_pool_is_not_read():
    pools.write_files("pool", {"0.png": IMAGES[0], "0.txt": "a", "w/locks/a": "", "w/artifacts/a.csv": "id,text\n1,b"})
    Path("pool/again").symlink_to(Path("pool").absolute())
    assert pools.contents("pool") == [(IMAGES[0], "a")]

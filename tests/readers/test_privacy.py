"""No message quotes a cell, and no exported image has metadata."""

import base64
import io
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, PngImagePlugin

import pools
import toy
from clipsieve.io.images import decode_image
from clipsieve.readers.pairs import Pair
from clipsieve.versioning.subset_files import write_shards

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
IMAGE, SCAN = pools.encoded(PIXELS), pools.dicom(PIXELS, "RGB")
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">Marker</x:xmpmeta>'


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("a.csv", "image,caption\nMarker.png,a\n"),
        ("a.csv", "0.png,Marker has a cyst\n1.png,Marker has none\n"),
        ("a.json", '{"Marker_1.png": "a cyst"}'),
        ("a.jsonl", '{"image": [{"bytes": "Marker"}], "caption": "a"}'),
        ("a.csv", "image,caption,split\n0.png,a,Marker\n"),
        ("a.csv", "image,label\n0.png,918273\n"),
        ("a.csv", "image,label\nMarker,a\n"),
    ],
)
def test_a_faulty_table_is_refused_without_its_cells(command, name, table):
    pools.write_files("data", {name: table, "0.png": IMAGE, "x/Marker.png": IMAGE, "y/Marker.png": IMAGE})
    benchmark = command("benchmarks", "score", settings={"evaluate.path": f"data/{name}"})
    for done in (command("inspect", f"data/{name}"), command("inspect", f"data/{name}", "--target"), benchmark):
        assert done.status == 2
        assert "Marker" not in done.err and "918273" not in done.err


def test_a_shards_answer_is_not_quoted(command):
    toy.write_tar(Path("set/test/0.tar"), [("0.png", IMAGE), ("0.cls", b"Marker")])
    pools.write_files("set", {"test/nshards.txt": "1", "classnames.txt": "a\nb"})
    done = command("benchmarks", "score", settings={"evaluate.path": "set"})
    assert "cannot be read" in done.err and "Marker" not in done.err


def test_a_file_in_a_cell_never_becomes_a_name():
    pq.write_table(pa.table({"image": [[{"bytes": SCAN, "path": "a.dcm"}]], "caption": ["a"]}), "a.parquet")
    assert [(pair.name, pair.image) for pair in pools.shards("a.parquet")[0].read()] == [("a.dcm", SCAN)]
    rows = [("image", "caption"), ("0.png", "a"), (base64.b64encode(SCAN).decode(), "b"), (repr(SCAN), "c")]
    pools.write_files("data", {"0.png": IMAGE, "a.csv": pools.as_csv(rows)})
    assert pools.read("data")[1] == [("row 2", "image is missing"), ("row 3", "image is missing")]


def exported(image):
    write_shards(Path("out"), [Pair("uid", "a", image, "")])
    return pools.read("out")[0][0].image


def annotated(kind, orientation=1, **options):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({0x010E: "Marker", 0x0112: orientation})
    text.add_text("Patient", "Marker")
    text.add_itxt("Note", "Marker", zip=True)
    return pools.encoded(PIXELS, kind, exif=exif, xmp=XMP, comment=b"Marker", pnginfo=text, **options)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "JPEG2000", "AVIF"])
def test_an_exported_image_has_no_metadata_and_looks_the_same(kind, orientation):
    original = annotated(kind, orientation)
    image = exported(original)
    assert b"Marker" in original and b"Marker" not in image
    opened = Image.open(io.BytesIO(image))
    assert not opened.getexif() and not opened.info.keys() & {"xmp", "comment", "Note"}
    assert np.array_equal(opened.convert("RGB"), decode_image(original))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_loses_notes_wherever_they_stand_and_nothing_else(options):
    plain, noted = pools.encoded(PIXELS, "JPEG", **options), annotated("JPEG", **options)
    iptc, comment = (struct.pack(">HH", marker, 8) + b"Marker" for marker in (0xFFED, 0xFFFE))
    assert exported(noted[:2] + iptc + noted[2:-2] + comment + noted[-2:] + noted) == plain == exported(plain)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_other_compressed_pixels_are_kept_too(kind):
    assert pools.encoded(PIXELS, kind)[12:] in exported(annotated(kind) + b"Marker")

"""The same pairs, written in each format that a pool can have."""

import base64
import csv
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import toy
from clipsieve.io.images import decode_image
from clipsieve.readers.pairs import Pair
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store

PATIENT = "Doe^Marker^Secret"


def shards(path, role="pool", **settings):
    return open_pool(Source(path=str(path), **settings), role)


def read(path, role="pool", **settings):
    """The pairs, and the (uid, reason) of each skipped item. Checks on the way what every shard promises."""
    pairs, skipped = [], []
    for shard in shards(path, role, **settings):
        items = list(shard.read())
        assert len(items) == shard.count()
        found = [it for it in items if isinstance(it, Pair)]
        if not shard.embedded:
            assert shard.fetch([it.locator for it in found[::-1]]) == [it.image for it in found[::-1]]
        pairs += found
        skipped += [(it.uid, it.reason) for it in items if not isinstance(it, Pair)]
    return pairs, skipped


def contents(path, role="pool", **settings):
    pairs, skipped = read(path, role, **settings)
    assert not skipped
    return sorted((pair.image, pair.caption) for pair in pairs)


def identities(path, **settings):
    return {shard.identity(Store(Path("digests")).digest) for shard in shards(path, **settings)}


def samples(count, first=0):
    """(image, caption) for each pair."""
    return [(image, f"{caption} {first + n}") for n, (_, image, caption) in enumerate(toy.colour_pairs(count, first))]


def write_files(folder, files):
    for name, content in dict(files).items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in dict(files).items():
            archive.writestr(name, content)
    return path


def compress(path, suffix, codec):
    with pa.CompressedOutputStream(f"{path}{suffix}", codec) as stream:
        stream.write(path.read_bytes())
    path.unlink()


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def seen(data):
    picture = decode_image(data)
    assert picture.mode == "RGB"
    return np.asarray(picture).astype(int)


def dicom(pixels, photometric="MONOCHROME2", syntax=None, **header):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.PatientName = dataset.PatientID = PATIENT
    dataset.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    dataset.update(header)
    if syntax and syntax.is_compressed:
        dataset.compress(syntax)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _images(pairs, pattern="{}.png"):
    return {pattern.format(n): image for n, (image, _) in enumerate(pairs)}


def _captions(pairs, pattern="{}.txt"):
    return {pattern.format(n): caption.encode() for n, (_, caption) in enumerate(pairs)}


def _rows(pairs, pattern):
    return [(pattern.format(n), caption) for n, (_, caption) in enumerate(pairs)]


def webdataset(folder, pairs):
    return toy.write_shards(folder, [(None, *pair) for pair in pairs], per_shard=5)


def compressed_webdataset(folder, pairs):
    webdataset(folder, pairs)
    for tar in folder.iterdir():
        compress(tar, ".gz", "gzip")
    return folder


def biomedica(folder, pairs):
    key = "commercial/7-PMC1.2-{}-fig.3"
    records = {f"{key.format(n)}.json": b'{"image_size": [40, 36], "article_title": "T"}' for n in range(len(pairs))}
    members = _images(pairs, key + ".jpg") | _captions(pairs, key + ".txt") | records
    toy.write_tar(folder / "commercial" / "0.tar", sorted(members.items()))
    return folder


def open_clip_table(folder, pairs):
    rows = [("filepath", "title"), *_rows(pairs, f"{folder.absolute()}/elsewhere/{{}}.png")]
    write_files(folder, _images(pairs, "elsewhere/{}.png") | {"tables/pairs.csv": as_csv(rows, delimiter="\t")})
    return folder / "tables" / "pairs.csv"


def roco(folder, pairs):
    for split, part in (("train", pairs), ("test", samples(2, first=900))):
        name = f"ROCOv2_2023_{split}_{{:06}}"
        write_zip(folder / f"{split}_images.zip", _images(part, f"{split}/{name}.jpg"))
        write_files(folder, {f"{split}_captions.csv": as_csv([("ID", "Caption"), *_rows(part, name)])})
        write_files(folder, {f"{split}_concepts.csv": as_csv([("ID", "CUIs"), (name.format(0), "C1")])})
    return folder


def pmc_oa(folder, pairs):
    write_zip(folder / "images.zip", _images(pairs, "subfigures/PMC1_Fig3_{}.jpg"))
    rows = ({"image": name, "caption": text, "alignment_score": 1} for name, text in _rows(pairs, "PMC1_Fig3_{}.jpg"))
    return write_files(folder, {"pmc_oa.jsonl": as_jsonl(rows)}) / "pmc_oa.jsonl"


def medtrinity(folder, pairs):
    images = list(_images(pairs, "shard/a b.nii_{}.png").items())
    for part in range(2):
        toy.write_tar(folder / "accessible" / f"{part}.tar", images[part::2][::-1])
        compress(folder / "accessible" / f"{part}.tar", ".zst", "zstd")
    names, captions = zip(*_rows(pairs, "a b.nii_{}.png"), strict=True)
    pq.write_table(pa.table({"file_name": names, "caption": captions}), folder / "full.parquet")
    return folder


def hugging_face(folder, pairs):
    (folder / "data").mkdir(parents=True)
    table = pa.Table.from_pylist([{"image": {"bytes": it, "path": None}, "Caption": [text]} for it, text in pairs])
    pq.write_table(table, folder / "data" / "train-00000-of-00001.parquet", row_group_size=3)
    pq.write_table(table[:1], folder / "data" / "test-00000-of-00001.parquet")
    return folder


def base64_table(folder, pairs):
    rows = ({"text": text, "img": base64.b64encode(image).decode()} for image, text in pairs)
    return write_files(folder, {"pairs.jsonl": as_jsonl(rows)})


def metadata_jsonl(folder, pairs):
    rows = ({"file_name": name, "text": text} for name, text in _rows(pairs, "{}.png"))
    return write_files(folder, _images(pairs, "train/{}.png") | {"train/metadata.jsonl": as_jsonl(rows)})


def caption_files(folder, pairs):
    litter = {"._fig.0.png": b"\0", ".DS_Store": b"\0", "README.txt": "About"}
    return write_files(folder, _images(pairs, "fig.{}.PNG") | _captions(pairs, "fig.{}.txt") | litter)


def zip_of_caption_files(folder, pairs):
    return write_zip(folder / "pool.zip", _images(pairs) | _captions(pairs))


def synthesized(folder, pairs):
    write_files(folder, _images(pairs, "images/{}.png") | {"artifact.json": "{}", "log/a.csv": "id,text\n1,a\n"})
    names, captions = zip(*_rows(pairs, "images/{}.png"), strict=True)
    pq.write_table(pa.table({"caption": captions, "image": names}), folder / "pairs.parquet")
    return folder


FORMATS = [
    *(webdataset, compressed_webdataset, biomedica, open_clip_table, roco, pmc_oa, medtrinity, hugging_face),
    *(base64_table, metadata_jsonl, caption_files, zip_of_caption_files, synthesized),
]


def medmnist(path, labels, size=(8, 8)):
    """`labels` has an array for each split."""
    random, arrays = np.random.default_rng(0), {}
    for split, values in labels.items():
        arrays[f"{split}_labels"] = np.array(values, np.uint8)
        arrays[f"{split}_images"] = random.integers(0, 256, (len(values), *size), np.uint8)
    np.savez_compressed(path, **arrays)
    return arrays

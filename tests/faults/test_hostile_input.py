"""Pools that are damaged, oversized or private, through whole runs."""

import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import clipsieve
import pools
import toy
from clipsieve.features.subsets import read_subset
from clipsieve.io.limits import MAX_IMAGE_BYTES, MAX_RECORD_BYTES

PAIRS = pools.samples(100)


def skipped(results):
    return sorted(tuple(row.values()) for row in pq.read_table(results["embed"].path / "skipped.parquet").to_pylist())


def table_pool(images, rows=100):
    table = pools.as_csv([("uid", "image", "caption"), *((f"u{n}", f"{n}.png", PAIRS[n][1]) for n in range(rows))])
    return {
        "pool.path": str(pools.write_files("pool", {f"{n}.png": it for n, it in images.items()} | {"a.csv": table}))
    }


def test_a_cut_jpeg_is_one_named_skip_and_the_others_keep_their_ids(settings):
    images = {n: pools.encoded(Image.open(io.BytesIO(PAIRS[n][0])), "JPEG", quality=95) for n in range(10)}
    images[4] = images[4][: len(images[4]) * 3 // 4]
    results = clipsieve.run(settings | table_pool(images, rows=10), until="embed")
    assert skipped(results) == [("u4", "unreadable image")]
    stored = pq.read_table(sorted(Path(settings["workdir"]).glob("artifacts/features/*/pairs.parquet"))).to_pylist()
    assert {it["uid"]: it["caption"] for it in stored if it["uid"][0] == "u"} == {
        f"u{n}": PAIRS[n][1] for n in images if n != 4
    }


def test_missing_images_are_listed_and_the_share_is_of_the_rest(settings):
    settings |= table_pool({n: PAIRS[n][0] for n in range(100) if n % 10}) | {"select.method": "random"}
    results = clipsieve.run(settings, until="select")
    assert skipped(results) == sorted((f"u{n}", "image is missing") for n in range(0, 100, 10))
    kept = read_subset(results["select"].path)["uid"].to_pylist()
    left_out = pq.read_table(results["select"].path / "left_out.parquet")["uid"].to_pylist()
    assert len(kept) == 27
    assert sorted([*kept, *left_out, *(uid for uid, _ in skipped(results))]) == sorted(f"u{n}" for n in range(100))
    pools.write_files("pool", {"0.png": PAIRS[0][0]})
    assert len(skipped(clipsieve.run(settings, until="embed"))) == 9


def test_too_many_unreadable_pairs_stop_the_run_until_that_is_allowed(settings, command):
    settings |= table_pool({n: PAIRS[n][0] if n % 5 else b"<html>" for n in range(100)})
    done = command("run", "--until", "embed", settings=settings)
    assert done.status == 2
    assert "unreadable image: 20" in done.err
    assert command("run", "--until", "embed", settings=settings | {"embed.max_unreadable": 0.25}).status == 0


def test_failed_downloads_do_not_stop_a_run(settings, tmp_path):
    pools.webdataset(tmp_path / "pool", PAIRS[:5])
    pq.write_table(pa.table({"key": [f"{n:04}" for n in range(50)]}), "pool/00000.parquet")
    assert len(skipped(clipsieve.run(settings | {"pool.path": "pool"}, until="embed"))) == 45


def test_one_uid_for_two_pairs_is_refused(settings, tmp_path):
    toy.write_shards(tmp_path / "pool", [("same", *pair) for pair in PAIRS[:2]], per_shard=1)
    with pytest.raises(clipsieve.UserError, match="uid same to different pairs"):
        clipsieve.run(settings | {"pool.path": "pool"}, until="embed")


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return PAIRS[0][0][:12] + header + struct.pack(">I", zlib.crc32(header)) + PAIRS[0][0][33:]


def test_pairs_past_the_limits_are_refused_within_half_a_gigabyte():
    images = {"wide.png": png_claiming(13_000, 13_000), "wider.png": png_claiming(60_000, 60_000)}
    images |= {"strip.png": pools.encoded(np.zeros((1, 200_000), np.uint8)), "wordy.png": PAIRS[0][0]}
    images |= {"scan.dcm": pools.dicom(np.zeros((2, 2), np.uint16), Rows=65_000, Columns=65_000)}
    images |= {"a.png": PAIRS[0][0], "big.png": b"", "essay.png": PAIRS[0][0]}
    pools.write_files("pool", images | {f"{name[:-4]}.txt": "a" for name in images} | {"wordy.txt": "a " * 40_000})
    os.truncate("pool/big.png", 100 * MAX_IMAGE_BYTES)
    os.truncate("pool/essay.txt", 100 * MAX_RECORD_BYTES)
    with zipfile.ZipFile("pool/bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b.png", PAIRS[0][0])
        archive.writestr("b.txt", bytes(MAX_RECORD_BYTES + 1))
    toy.write_tar(Path("a.tar"), [("0.png", PAIRS[0][0]), ("0.txt", b"a")])
    with Path("a.tar").open("ab") as shard:
        (header := tarfile.TarInfo("1.png")).size = 8 * MAX_IMAGE_BYTES
        shard.write(header.tobuf())
        shard.truncate(shard.tell() + header.size + 1024)
    code = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
from clipsieve.cli import main
main(["inspect", "pool", "--json"]), print(end="\\0"), main(["inspect", "a.tar", "--json"])"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert not done.returncode, done.stderr
    folder, shard = (
        {name: it["count"] for name, it in json.loads(out)["problems"].items()} for out in done.stdout.split("\0")
    )
    assert shard == {"file is over the size limit": 1}
    assert folder == {
        "file is over the size limit": 3,
        "image is over the pixel limit": 3,
        "image is over the limit on aspect ratio": 1,
        "caption is over the length limit": 1,
    }


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_from_a_pool_or_a_model_folder_is_unpickled(settings, stored_run, command, tmp_path):
    import torch

    objects = np.array([[Tripwire()]] * 100)
    np.savez("pool/00000.npz", toy_img=objects, toy_txt=objects)
    np.savez("medmnist.npz", train_images=objects, train_labels=objects)
    model = shutil.copytree(settings["model.name"].removeprefix("local-dir:"), tmp_path / "model")
    (model / "open_clip_model.safetensors").unlink()
    torch.save({"weight": Tripwire()}, model / "open_clip_pytorch_model.bin")
    toy.write_tar(Path("a.tar"), [("0.png", PAIRS[0][0]), ("0.txt", b"a"), ("0.pkl", pickle.dumps(Tripwire()))])
    changes = [{"pool.path": "medmnist.npz"}, {"model.name": f"local-dir:{model}"}, {"pool.path": "a.tar"}]
    runs = [stored_run, *(settings | change for change in changes)]
    assert [command("run", "--until", "embed", settings=it).status for it in runs] == [2, 2, 2, 0]
    assert not Path("unpickled").exists()


def test_no_name_in_a_pool_leads_a_write_out_of_the_workdir(settings, tmp_path, monkeypatch):
    (deep := tmp_path / "a/b/c/d/e/f/g/h").mkdir(parents=True)
    monkeypatch.chdir(deep)
    names = [f"{'../' * (n % 8)}out{n}" if n % 2 else f"{tmp_path}/out{n}" for n in range(24)]
    parts = (
        zip(("png", "txt", "json"), (image, text.encode(), json.dumps({"uid": name}).encode()), strict=True)
        for name, (image, text) in zip(names, PAIRS, strict=False)
    )
    toy.write_tar(
        deep / "a.tar", [(f"{name}.{kind}", it) for name, part in zip(names, parts, strict=True) for kind, it in part]
    )
    results = clipsieve.run(settings | {"pool.path": "a.tar", "workdir": "work"})
    assert results["embed"].summary["pool"]["pairs"] == 24
    assert [it for it in tmp_path.rglob("*") if it.is_file() and deep / "work" not in it.parents] == [deep / "a.tar"]


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_no_dicom_header_field_reaches_a_message_or_a_file(settings, tmp_path, caplog, recwarn, command):
    scans = [
        pools.dicom(
            np.asarray(Image.open(io.BytesIO(it)).convert("L")).astype(np.uint16) * 9,
            WindowCenter="1234567890123456",
            WindowWidth=0,
        )
        for it, _ in PAIRS[:24]
    ]
    scans[0] = scans[0].replace(b"1234567890123456", pools.PATIENT[:16].encode())
    scans[1] = scans[1][:-99]
    path = pools.caption_files(tmp_path / "pool", [(scan, text) for scan, (_, text) in zip(scans, PAIRS, strict=False)])
    done = [
        command("run", settings=settings | {"pool.path": str(path)}),
        command("inspect", path),
        command("inspect", path, "--list"),
    ]
    assert [it.status for it in done] == [0, 0, 0]
    assert "Marker" not in f"{done} {caplog.text} {[str(it.message) for it in recwarn]}"
    stored = [it for it in Path(settings["workdir"]).rglob("*") if it.is_file()]
    assert any(it.suffix == ".png" for it in stored)
    assert [it for it in stored if b"Marker" in it.read_bytes()] == []


def test_class_names_as_a_mapping_serve_a_whole_run(settings, database, command):
    pools.write_files("classes", {f"{'ab'[n % 2]}/{n}.png": PAIRS[n][0] for n in range(16)})
    settings |= {"target.path": "classes", "target.class_names": {"a": "cyst"}, "tracking.enabled": True}
    assert command("run", settings=settings).status == 0
    stored = pq.read_table(sorted(Path(settings["workdir"]).glob("artifacts/features/*/pairs.parquet")))
    assert {"an image of cyst", "an image of b"} <= set(stored["caption"].to_pylist())


@pytest.mark.parametrize("value", ["2024-13-45", "{{c}}", "[{{c}}]", "{[a]: b}", "{a: [b]}", "!!binary x"])
def test_a_value_that_yaml_reads_oddly_is_refused_in_one_line(command, value):
    done = command("settings", "-s", f"target.class_names={value}")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "target.class_names" in done.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_an_editor_on_windows_saves_them(command, encoding):
    Path("params.yaml").write_bytes("# Größe\r\n\r\nsketch:\r\n  ridge: 1e-6  \r\n".encode(encoding))
    assert "ridge: 1e-06" in command("settings").out

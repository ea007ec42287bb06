import json
import os
import shutil
import time

import pytest

from clipsieve.store.artifacts import MARKER, Store, write_whole

WEIGHTS = bytes(range(256)) * 16


def write_weights(out):
    (out / "weights.bin").write_bytes(WEIGHTS)
    (out / "weights.bin").chmod(0o600)  # as safetensors leaves its files


@pytest.fixture
def artifact(tmp_path):
    return Store(tmp_path / "work").make("train", "key", write_weights)


def test_damage_of_the_same_size_and_date_is_noticed(artifact, tmp_path):
    file = artifact.path / "weights.bin"
    before = file.stat()
    time.sleep(0.02)  # file times are coarse
    file.write_bytes(WEIGHTS[:2048] + bytes(2048))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not artifact.is_intact()
    assert Store(tmp_path / "work").find("train", "key") is None
    assert Store(tmp_path / "work").make("train", "key", write_weights).is_intact()
    assert file.read_bytes() == WEIGHTS


def test_a_copied_artifact_is_found(artifact, tmp_path):
    assert Store(shutil.copytree(tmp_path / "work", tmp_path / "copy")).find("train", "key")


def test_a_marker_without_checksums_is_read(artifact, tmp_path):
    marker = {"format": 1, "files": {"weights.bin": len(WEIGHTS)}, "parts": [], "summary": {"steps": 3}}
    (artifact.path / MARKER).write_text(json.dumps(marker))
    assert Store(tmp_path / "work").find("train", "key").summary == {"steps": 3}
    assert artifact.is_intact()


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_files_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        artifact = Store(tmp_path / "work").make("train", "key", write_weights)
    finally:
        os.umask(before)
    assert (artifact.path / "weights.bin").stat().st_mode & 0o777 == mode


def test_files_markers_and_their_folders_are_synced(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    folder = Store(tmp_path / "work").make("train", "key", write_weights).path
    write_whole(receipt := tmp_path / "runs" / "receipt.json", "{}")
    written = (folder / "weights.bin", folder / MARKER, folder, folder.parent, receipt, receipt.parent)
    assert synced >= {path.stat().st_ino for path in written}


def test_content_is_the_same_to_the_maker_and_to_a_later_process(tmp_path):
    made = Store(tmp_path).make("select", "key", lambda out: {"by size": {2: 1, 10: 1}})  # JSON's keys sort as text
    assert made == Store(tmp_path).find("select", "key")

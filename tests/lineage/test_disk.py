"""A model's weights take their room once, and neither the workdir nor the registry needs the other to stay."""

import errno
import shutil
from pathlib import Path

import pytest

import clipsieve
from clipsieve.store.artifacts import Store
from clipsieve.store.gc import plan_sweep

WEIGHTS = "open_clip_model.safetensors"


def bytes_on_disk(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in Path(folder).rglob("*.safetensors")}.values())


@pytest.mark.parametrize("scope", ["auto", "heads", "full"])
def test_the_weights_are_stored_once_and_outlive_gc(tracked_run, command, scope):
    trained = clipsieve.run(tracked_run | {"train.scope": scope}, until="publish")["train"].path / WEIGHTS
    weights, registered = trained.read_bytes(), next(Path("work/mlflow").rglob(WEIGHTS))
    assert bytes_on_disk("work") < 1.1 * len(weights)
    assert not registered.stat().st_mode & 0o222

    freed = {folder.path: folder.size for folder in plan_sweep(Store(Path("work")), keep_runs=0).freed}
    assert freed[trained.parent] < len(weights)
    assert command("gc", "--keep-runs", 0, "--delete").status == 0
    assert not trained.exists() and registered.read_bytes() == weights


def test_a_registry_on_another_disk_gets_a_copy(tracked_run, monkeypatch):
    def other_disk(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", other_disk)
    trained = clipsieve.run(tracked_run, until="publish")["train"].path / WEIGHTS
    assert next(Path("work/mlflow").rglob(WEIGHTS)).read_bytes() == trained.read_bytes()


def test_damaged_weights_are_rebuilt_only_from_their_own_base(tracked_run, tiny_clip, command, tmp_path):
    base = shutil.copytree(tracked_run["model.name"].removeprefix("local-dir:"), tmp_path / "base")
    trained = clipsieve.run(tracked_run | {"model.name": str(base)}, until="publish")["train"].path / WEIGHTS
    weights = trained.read_bytes()

    def export_after_damage(out):
        trained.chmod(0o644)
        trained.write_bytes(b"cut")
        return command("export", "models:/clipsieve/1", "--format", "open_clip", "--out", out)

    assert export_after_damage("first").status == 0
    assert trained.read_bytes() == weights and trained.stat().st_nlink == 2
    shutil.copy(Path(tiny_clip.removeprefix("local-dir:"), WEIGHTS), base)
    assert "missing or damaged" in export_after_damage("second").err

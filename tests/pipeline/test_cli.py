import os
import subprocess
import sys

import toy
from clipsieve.settings.load import load_settings

CLIPSIEVE = [sys.executable, "-m", "clipsieve"]
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def test_a_reader_that_stops_early_gets_no_error(tmp_path):
    pool = toy.write_shards(tmp_path / "pool", toy.colour_pairs(4))
    for arguments in (["inspect", pool, "--list"], ["settings"]):
        reading, writing = os.pipe()
        os.close(reading)
        done = subprocess.run([*CLIPSIEVE, *arguments], stdout=writing, stderr=subprocess.PIPE)
        os.close(writing)
        assert (done.returncode, done.stderr) == (141, b"")


def test_settings_are_printed_as_utf8_in_an_ascii_locale(tmp_path):
    (tmp_path / "params.yaml").write_text("select:\n  prompt: Röntgen\n  method: prompt\n", encoding="utf-8")
    printed = subprocess.run([*CLIPSIEVE, "settings"], env=os.environ | ASCII_LOCALE, capture_output=True, check=True)
    (tmp_path / "printed.yaml").write_bytes(printed.stdout)
    assert load_settings(tmp_path / "printed.yaml").select.prompt == "Röntgen"


def test_each_stage_logs_its_device_and_a_missing_gpu_stops_it(stored_run, command, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CLIPSIEVE_GPUS", "1")
    for share in ([], ["--part", 0, "--parts", 2]):
        refused = command("stage", "embed", *share, settings=stored_run)
        assert (refused.status, "asked for a GPU" in refused.err) == (2, True)
    monkeypatch.delenv("CLIPSIEVE_GPUS")
    logged = command("run", "--until", "select", settings=stored_run).err
    assert all(f"{stage}: on the CPU" in logged for stage in ("embed", "hygiene", "sketch", "score", "select"))

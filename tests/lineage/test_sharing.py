"""What leaves the workdir. Every caption, uid and image file here bears a patient's name."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import clipsieve
import toy
from clipsieve.features.subsets import datacomp_uids, read_subset
from clipsieve.stages.job import DEFINITIONS

PATIENT = "Zelinka"


def named_pairs(count, first=0):
    pairs = toy.colour_pairs(count, first=first)
    return [(f"{PATIENT}_{uid}.png", image, f"{caption} of {PATIENT}") for uid, image, caption in pairs]


def content(file):
    data = file.read_bytes()
    return str(pq.read_table(io.BytesIO(data)).to_pylist()).encode() if data.startswith(b"PAR1") else data


def leaks(*places):
    files = [file for place in map(Path, places) for file in (place, *place.rglob("*")) if file.is_file()]
    assert files
    marks = (PATIENT.encode(), b"base64,/9j/")  # a JPEG in a page
    return [file for file in files if any(mark in content(file) for mark in marks)]


@pytest.fixture
def patients(versioned_run, tracked_run, tmp_path):
    benchmark = tmp_path / "colours"
    for number, colour in enumerate([*toy.COLOURS] * 3):
        (benchmark / colour).mkdir(parents=True, exist_ok=True)
        (benchmark / colour / f"{PATIENT}_{number}.png").write_bytes(toy.colour_image(colour, 10_000 + number))
    broken = (f"{PATIENT}.png", b"no image", f"a scan of {PATIENT}")
    paths = {
        "pool.path": toy.write_shards(tmp_path / "named_pool", [*named_pairs(60), broken]),
        "target.path": toy.write_shards(tmp_path / "named_target", named_pairs(24, first=1000)),
        "evaluate.path": str(benchmark),
    }
    return versioned_run | tracked_run | paths | {"synthesize.pairs": 4, "synthesize.decoder": "nearest"}


def test_no_picture_caption_or_file_name_leaves_the_workdir(patients, command, git):
    run = command("run", "--json", settings=patients | {"report.pictures": True})
    promotion = command("promote", settings=patients)
    assert (run.status, promotion.status) == (0, 3)
    assert leaks("work/mlflow", "work/mlflow.db", "storage", "repository") == []
    assert PATIENT not in str((run, promotion, git("log", "--patch", "--all")))

    paths = {stage: Path(result["path"]) for stage, result in json.loads(run.out).items()}
    assert leaks(paths["report"]) == [paths["report"] / "log/report.html"]
    assert len(leaks(paths["evaluate"])) == 2
    assert len(list(Path("work/mlflow").rglob("report.html"))) == 1


def test_one_setting_shares_the_report_and_the_prototypes_captions(patients):
    clipsieve.run(patients)
    shared = clipsieve.run(patients | {"tracking.share_examples": True})
    assert [stage for stage, result in shared.items() if not result.cached] == ["version", "publish", "report"]
    assert [file.name for file in leaks("work/mlflow", "repository/subsets")] == ["report.html", "pairs.parquet"]


def test_a_new_file_or_text_of_a_stage_stays_in_the_workdir(tracked_run, monkeypatch):
    from clipsieve.stages import train

    def talkative(job, out, run=train.run):
        summary = run(job, out)
        for name in ("hardest.csv", "log/hardest.csv", "heads/hardest.csv"):
            (out / name).write_text(PATIENT)
        return summary | {"hardest": PATIENT, "headline": PATIENT}

    monkeypatch.setitem(DEFINITIONS, "train", replace(train.DEFINITION, run=talkative))
    assert clipsieve.run(tracked_run)["train"].summary["hardest"] == PATIENT
    assert leaks("work/mlflow", "work/mlflow.db") == []


def test_a_version_with_hashed_uids_still_finds_its_pairs(patients, command):
    chosen = read_subset(clipsieve.run(patients, until="version")["select"].path)["uid"].to_pylist()
    stored = read_subset(Path("repository/subsets/colours/data"))["uid"].to_pylist()
    assert not set(stored) & set(chosen)
    assert sorted(datacomp_uids(stored).tolist()) == sorted(datacomp_uids(chosen).tolist())
    assert command("subset", "export", "colours", "-o", "shards", settings=patients).status == 0
    exported = command("inspect", "shards", "--list").out.splitlines()
    assert {json.loads(line)["uid"] for line in exported} == set(chosen)

"""Each stage's output on a seeded run, pinned to its revision: other results must come under another key.

When a stage is meant to give other results, raise the `revision` in its Definition, then write the pins again:

    CLIPSIEVE_REPIN=1 pytest tests/pipeline/test_pinned.py
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import clipsieve
import toy
import whole_run
from clipsieve.cli import main
from clipsieve.settings.load import load_settings
from clipsieve.settings.public import numbers_in
from clipsieve.stages.graph import STAGES
from clipsieve.stages.job import DEFINITIONS, Job

PINS = Path(__file__).with_name("pinned.json")


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def checksum(values):
    """One number that follows every value and its place, and that rounding hardly moves."""
    values = np.nan_to_num(np.asarray(values, float).ravel())
    return float(values @ np.random.default_rng(0).uniform(0.5, 1.5, len(values)) / max(1, len(values)))


def fingerprint(stage, result, job):
    found = dict(numbers_in(result.summary))
    found |= {name: result.summary[name] for name in ("subset", "content", "tag", "uri") if name in result.summary}
    for file in sorted(result.path.glob("*.parquet")):
        table = pq.read_table(file)
        for name in set(table.column_names) - {"shard"}:  # shards are in the order of their keys
            is_float = pa.types.is_floating(table[name].type)
            if is_float or not pa.types.is_nested(table[name].type):
                values = table[name].to_pylist()
                found[f"{file.name}/{name}"] = checksum(values) if is_float else digest(repr(values))
    for file in result.path.glob("*.safetensors"):
        tensors = load_file(file)
        found[file.name] = checksum(np.abs(np.concatenate([tensors[name].ravel() for name in sorted(tensors)])))
    if stage == "embed":
        image, text = job.features("pool").take()
        found |= {"image": checksum(image.abs()), "text": checksum(text.abs())}
    if stage == "report":  # its words: figures and pictures follow the earlier stages
        page = (result.path / "log" / "report.html").read_text(encoding="utf-8")
        found["words"] = digest(
            " ".join(re.findall(r"[a-zA-Z]{3,}", re.sub(r"(?s)<(style|code).*?</\1>|<.*?>", " ", page)))
        )
    return dict(sorted(found.items()))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, tiny_siglip, empty_database):
    folder = tmp_path_factory.mktemp("pinned")
    (folder / "work").mkdir()
    shutil.copy(empty_database, folder / "work")
    run = whole_run.write_inputs(folder, tiny_siglip)
    # Enough pairs that no prototype has two members, which rounding alone would have to choose between.
    repeats = toy.colour_pairs(100, first=100) + [
        (None, *pair) for _, *pair in toy.colour_pairs(3) + toy.colour_pairs(2, first=10_000)
    ]
    toy.write_shards(folder / "pool" / "repeats", repeats)
    run |= {"workdir": str(folder / "work"), "embed.precision": "fp32", "train.precision": "fp32"}
    run |= {"score.methods": ["chips", "kl"], "sketch.ridge": 0.01, "train.learning_rate": 1e-3}
    run |= {"tracking.enabled": True, "version.name": "colours", "version.repository": str(folder / "repository")}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("DVC_SITE_CACHE_DIR", str(folder / "dvc"))
        assert main(["init", "repository"]) == 0
        results, job = clipsieve.run(run), Job(load_settings(None, run))
        return {
            stage: {
                "revisions": {earlier: DEFINITIONS[earlier].revision for earlier in job.plan(stage)},
                "output": fingerprint(stage, result, job),
            }
            for stage, result in results.items()
        }


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_gives_its_pinned_output(outputs, stage):
    pins, now = json.loads(PINS.read_bytes()), outputs[stage]
    if os.environ.get("CLIPSIEVE_REPIN") and pins.get(stage, {}).get("revisions") != now["revisions"]:
        pins[stage] = now
        PINS.write_text(json.dumps(pins, indent=1) + "\n")
    assert now["revisions"] == pins[stage]["revisions"], "a revision has changed; write the pins again"
    expected = {
        name: value if isinstance(value, str) else pytest.approx(value, rel=2e-3, abs=2e-5)
        for name, value in pins[stage]["output"].items()
    }
    assert now["output"] == expected, f"raise the revision of {stage}"

"""A stage's key holds every setting that the stage reads, and none that cannot change its result."""

import shutil
import sys
from typing import Literal, get_args, get_origin

import pytest

import clipsieve
import toy
import whole_run
from clipsieve.features.stored import Features
from clipsieve.settings import Settings
from clipsieve.settings.load import flatten, load_settings, setting_fields
from clipsieve.settings.section import NOT_IDENTITY, Section
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.runner import check, run_stage

FIELDS = dict(setting_fields())
NAMES = {
    "select.method": ["random", "chips", "kl", "iwl"],
    "select.gate": ["clip", "chips", "kl"],
    "select.prompt": ["a red patch", "a green patch"],
    "score.methods": [["kl"], ["trak"], ["normsim"]],
    "train.scope": ["heads", "full", "last_blocks"],
    "publish.name": ["other"],
    "version.name": ["other"],
}
# Callers that hand a setting on, or ask which stages run. What comes of that is in the key by other means.
BOOKKEEPING = {"features", "is_on", "needs", "reads", "plan", "own_key", "public_settings", "fingerprint"}

RUNS = {
    "defaults": {},
    "every score": {
        "select.method": "iwl",
        "select.prompt": "a blue patch",
        "select.gate": "negclip",
        "score.methods": ["chips", "chips_text", "dot", "tracin", "trak", "normsim", "kl"],
        "hygiene.target_holdout": 0.2,
        "train.scope": "heads",
        "train.loss": "sigmoid",
        "train.mix": 0.5,
    },
    "sketched": {
        "select.method": "chips",
        "sketch.solver": "jl",
        "sketch.dim": 32,
        "synthesize.source": "subset",
        "train.scope": "last_blocks",
        "train.blocks": 1,
        "train.steps": None,
        "train.epochs": 1,
    },
}


def other_values(name, value, other_model):
    """Values that a setting could have instead."""
    if name.endswith("model.name"):
        return [other_model]
    if name in NAMES:
        return NAMES[name]
    annotation = FIELDS[name].annotation
    kinds = (annotation, *get_args(annotation))
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    return words or ([True, False] if bool in kinds else [2, 3, 0.25, 0.5, 101, 0])


def settings_read_by(stage, job, monkeypatch):
    """Runs the stage, and gives the dotted names of the settings that its work looked at."""
    prefixes = {id(job.settings): ""}
    for name, section in job.settings:
        prefixes[id(section)] = f"{name}."
    prefixes[id(job.settings.train.model)] = "train.model."
    read = set()

    def note(name):
        callers, frame = set(), sys._getframe()
        while frame:
            callers.add(frame.f_code)
            frame = frame.f_back
        if DEFINITIONS[stage].run.__code__ in callers and not BOOKKEEPING & {code.co_name for code in callers}:
            read.add(name)

    def watch_section(section, name):
        if (dotted := f"{prefixes.get(id(section))}{name}") in FIELDS:
            note(dotted)
        return object.__getattribute__(section, name)

    def watch_dump(section, **options):
        for name in (values := dump(section, **options)):
            getattr(section, name)
        return values

    def watch_features(features, name):
        if name == "seed":
            note("seed")
        return object.__getattribute__(features, name)

    dump = Section.model_dump
    with monkeypatch.context() as patch:
        patch.setattr(Section, "__getattribute__", watch_section)
        patch.setattr(Section, "model_dump", watch_dump)
        patch.setattr(Features, "__getattribute__", watch_features)
        assert not run_stage(job, stage).cached
    return read


def key_ingredients(stage, settings):
    """Not the planned key: an earlier stage may read the same setting, and yet give the same output."""
    job = Job(load_settings(None, settings))
    reads = job.reads(stage)
    return job.own_key(stage), reads, job.key("embed") if "embed" in reads else None


@pytest.mark.parametrize("run", RUNS)
def test_every_setting_that_a_stage_reads_is_in_its_key(run, tmp_path, tiny_siglip, tiny_clip, monkeypatch):
    settings = whole_run.write_inputs(tmp_path, tiny_siglip) | RUNS[run] | {"workdir": str(tmp_path / "work")}
    settings["target.path"] = toy.write_shards(tmp_path / "larger", toy.colour_pairs(100, first=2000))
    job = Job(load_settings(None, settings))
    check(job, job.plan())
    values, missing, seen = flatten(job.settings.model_dump()), [], set()

    def changes_key(stage, name, value):
        try:
            return key_ingredients(stage, settings | {name: value}) != key_ingredients(stage, settings)
        except clipsieve.UserError:  # not a valid value, or not beside the other settings
            return None

    for stage in job.plan():
        for name in sorted(settings_read_by(stage, job, monkeypatch)):
            section = Settings.model_fields[name.partition(".")[0]]
            if NOT_IDENTITY in (*FIELDS[name].metadata, *section.metadata):
                continue
            seen.add(name)
            others = [value for value in other_values(name, values[name], tiny_clip) if value != values[name]]
            verdicts = {changes_key(stage, name, value) for value in others}
            if False in verdicts and True not in verdicts:
                missing.append(f"{stage} reads {name}")
    assert not missing
    assert {"seed", "select.method", "sketch.ridge", "train.learning_rate", "synthesize.pairs"} <= seen


def test_a_change_that_leaves_the_training_pairs_as_they_are_retrains_nothing(tmp_path, tiny_siglip):
    settings = whole_run.write_inputs(tmp_path, tiny_siglip) | {"workdir": "work", "train.scope": "heads"}
    clipsieve.run(settings)
    shutil.copytree(tmp_path / "benchmarks", more := tmp_path / "more")
    toy.write_benchmark(more / "others", count=8, first=20_000)
    for change in (
        {"sketch.ridge": 0.1},
        {"score.kl_candidates": 7},
        {"score.methods": ["kl"]},
        {"select.iwl_scale": 3},
        {"train.blocks": 1},
        {"train.precision": "fp32"},
        {"embed.precision": "bf16"},
        {"hygiene.duplicates": False},
        {"evaluate.path": str(more)},
    ):
        results = clipsieve.run(settings | change, until="train")
        assert results["embed"].cached and results["train"].cached, change

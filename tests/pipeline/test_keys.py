"""A stage's key holds every setting that the stage reads, and none that cannot change its result."""

import shutil
import sys
import traceback
from functools import partial

import pytest

import clipsieve
import toy
import whole_run
from clipsieve.features.stored import Features
from clipsieve.settings import Settings
from clipsieve.settings.load import load_settings, setting_fields
from clipsieve.settings.section import NOT_IDENTITY, Section
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.runner import check, run_stage

FIELDS = dict(setting_fields())
# Callers that hand a setting on, record it as lineage, or ask which stages run. None of that shapes a result.
BOOKKEEPING = {"features", "is_on", "needs", "reads", "plan", "own_key", "public_settings"}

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
    "screened": {"embed.screen": True, "embed.screen_sample": 20, "train.scope": "heads"},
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


def can_change_a_result(name):
    return NOT_IDENTITY not in (*FIELDS[name].metadata, *Settings.model_fields[name.partition(".")[0]].metadata)


def settings_read(job, action, within, ignored=frozenset()):
    """The settings that are looked at during `action`, under the function `within` and under none that is `ignored`."""
    prefixes = {id(section): f"{name}." for name, section in job.settings}
    prefixes |= {id(job.settings): "", id(job.train): "train.", id(job.settings.train.model): "train.model."}
    read, dump = set(), Section.model_dump

    def note(name):
        callers = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}
        if within.__code__ in callers and not ignored & {code.co_name for code in callers}:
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

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Section, "__getattribute__", watch_section)
        patch.setattr(
            Section, "__iter__", lambda section: iter([(name, getattr(section, name)) for name in vars(section)])
        )
        patch.setattr(Section, "model_dump", watch_dump)
        patch.setattr(Features, "__getattribute__", watch_features)
        action()
    return set(filter(can_change_a_result, read))


def settings_in_key(stage, settings):
    """Of earlier stages, only embed counts: another may read the same setting, and yet give the same output."""
    job = Job(settings)
    own = settings_read(job, partial(job.own_key, stage), DEFINITIONS[stage].key)
    return own | (settings_in_key("embed", settings) if "embed" in job.reads(stage) else set())


@pytest.mark.parametrize("run", RUNS)
def test_every_setting_that_a_stage_reads_is_in_its_key(run, tmp_path, tiny_siglip):
    values = whole_run.write_inputs(tmp_path, tiny_siglip) | RUNS[run] | {"workdir": str(tmp_path / "work")}
    values["target.path"] = toy.write_shards(tmp_path / "larger", toy.colour_pairs(100, first=2000))
    job = Job(load_settings(None, values))
    check(job, job.plan())
    read = {
        stage: settings_read(job, partial(run_stage, job, stage), DEFINITIONS[stage].run, BOOKKEEPING)
        for stage in job.plan()
    }
    assert not [f"{stage}: {name}" for stage in read for name in read[stage] - settings_in_key(stage, job.settings)]
    assert {"seed", "sketch.ridge"} <= read["sketch"] and "train.learning_rate" in read["train"]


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

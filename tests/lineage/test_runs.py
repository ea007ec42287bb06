"""What a person finds in MLflow: the runs' names, datasets and status, and a version's description."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
from markdown_it import MarkdownIt

import clipsieve
import toy
from clipsieve.orchestration.plan import make_plan
from clipsieve.registry import runs as tracked_runs
from clipsieve.settings.load import settings_from
from clipsieve.stages import runner
from clipsieve.stages.job import Job

COMPARE = "compare", "--methods", "random", "--fractions", 0.3, "--seeds", 1, "--steps", 2


def runs(client):
    """Oldest first."""
    return client.search_runs([client.get_experiment_by_name("clipsieve").experiment_id])[::-1]


@pytest.fixture
def tracked_selection(stored_run, database):
    return stored_run | {"tracking.enabled": True, "select.method": "random"}


def test_runs_are_named_apart_by_what_changed(tracked_selection, client):
    moved = toy.write_embeddings(Path("Zelinka 2024"), *toy.clustered_embeddings(200, seed=5))
    for change in ({}, {"seed": 1}, {"seed": 1, "train.scope": "both_heads", "pool.path": str(moved)}):
        clipsieve.run(tracked_selection | change, until="embed")
    shutil.rmtree(moved)
    toy.write_embeddings(Path(moved), *toy.clustered_embeddings(210, seed=6))
    clipsieve.run(tracked_selection | change, until="embed")

    titles, codes = zip(*(run.info.run_name.rsplit(" ", 1) for run in runs(client)), strict=True)
    changes = "", ", seed=1", ", other pool.path, train.scope=both_heads", ""
    assert (titles, len(set(codes))) == (tuple(f"random 10%{change}" for change in changes), 4)


def test_the_pool_the_target_and_the_subset_are_datasets(tracked_selection, client):
    selected = clipsieve.run(tracked_selection, until="select")["select"]
    clipsieve.run(tracked_selection | {"seed": 1}, until="select")
    first, second = ({it.dataset.name: it.dataset for it in run.inputs.dataset_inputs} for run in runs(client))

    sizes = {name: json.loads(dataset.profile)["num_rows"] for name, dataset in first.items()}
    assert sizes == {"pool": 300, "target": 40, "subset": 30}
    assert [name for name in first if first[name].digest != second[name].digest] == ["subset"]
    assert first["subset"].digest == selected.summary["subset"]
    assert mlflow.data.get_source(first["pool"]).uri == tracked_selection["pool.path"]


def test_a_target_of_names_is_a_dataset_without_them(tracked_run, client, tmp_path):
    (names := tmp_path / "names.txt").write_text("red\nblue\n")
    clipsieve.run(tracked_run | {"target.path": str(names)}, until="embed")
    (target,) = (it.dataset for it in runs(client)[0].inputs.dataset_inputs if it.dataset.name == "target")
    assert json.loads(target.profile) == {"num_rows": 2} and "blue" not in str(target)


def test_a_run_is_finished_only_after_its_last_stage(tracked_selection, client, monkeypatch):
    seen = []

    def watched(job, stage, run_stage=runner.run_stage):
        result = run_stage(job, stage)
        seen.append(runs(client)[0].info.status)
        return result

    monkeypatch.setattr(runner, "run_stage", watched)
    stages = clipsieve.run(tracked_selection, until="select")
    assert seen == ["RUNNING"] * (len(stages) - 1) + ["FINISHED"]


def test_so_is_one_whose_stages_are_separate_tasks(tracked_selection, client, command):
    clipsieve.run(tracked_selection | {"tracking.enabled": False, "select.fraction": 0.5}, until="embed")  # cached
    plan = make_plan(Job(settings_from(tracked_selection)), ["select"], most_parts=1)
    for stage in (stage for stage, state in plan["states"].items() if state == "due"):
        assert [run.info.status for run in runs(client)] == ["RUNNING"]
        assert command("stage", stage, "-p", plan["params"]).status == 0
    assert [run.info.status for run in runs(client)] == ["FINISHED"]

    make_plan(Job(settings_from(tracked_selection)), ["select"], most_parts=1)  # nothing is left to wait for
    assert [run.info.status for run in runs(client)] == ["FINISHED"]


def test_an_interruption_between_two_stages_ends_the_run(tracked_selection, client, monkeypatch):
    def interrupted(job, stage, run_stage=runner.run_stage):
        if stage == "select":
            raise KeyboardInterrupt
        return run_stage(job, stage)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "run_stage", interrupted)
        clipsieve.run(tracked_selection, until="select")
    assert [run.info.status for run in runs(client)] == ["KILLED"]
    clipsieve.run(tracked_selection, until="select")
    assert [run.info.status for run in runs(client)] == ["FINISHED"]


def test_an_end_that_mlflow_missed_is_sent_by_the_next_run(tracked_selection, client, command, monkeypatch):
    def unreachable(*arguments):
        raise mlflow.MlflowException("the server is away")

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "set_terminated", unreachable)
        assert command("run", "--until", "select", settings=tracked_selection).status == 1
    assert [run.info.status for run in runs(client)] == ["RUNNING"]
    clipsieve.run(tracked_selection, until="select")
    assert [run.info.status for run in runs(client)] == ["FINISHED"]
    monkeypatch.delattr(tracked_runs, "mlflow_client")  # and a cached run has nothing to say
    clipsieve.run(tracked_selection, until="select")


@pytest.mark.parametrize("setting", ["train.model.name", "model.name", "train.pool_images"])
def test_other_files_under_one_name_are_another_run(stored_run, tiny_siglip, tiny_clip, tmp_path, setting):
    def run_with(number):
        shutil.rmtree(folder := tmp_path / "files", ignore_errors=True)
        if setting == "train.pool_images":
            toy.write_shards(folder, toy.colour_pairs(4, first=10 * number))
        else:
            shutil.copytree((tiny_siglip, tiny_clip)[number].removeprefix("local-dir:"), folder)
        return Job(settings_from(stored_run | {setting: str(folder), "train.scope": "full"})).tracked_run().key

    assert run_with(0) == run_with(0) != run_with(1)


def test_a_comparison_is_logged_once_with_the_settings_that_it_used(tracked_selection, client, command):
    for unused in ({"train.steps": 7}, {"train.steps": 9, "sketch.ridge": 0.5}):
        assert command(*COMPARE, settings=tracked_selection | unused).status == 0
    parent, *rows = runs(client)
    assert (parent.info.run_name, len(rows), len(parent.inputs.dataset_inputs)) == ("compare", 5, 2)
    params = parent.data.params
    assert (params["compare.steps"], params["hygiene.target_holdout"]) == ("2", "0.3")
    assert not [key for key in params if key.startswith(("train.", "sketch.", "select.method", "select.fraction"))]

    client.set_terminated(parent.info.run_id, "FAILED")  # as after an outage
    client.delete_run(rows[-1].info.run_id)
    command(*COMPARE, settings=tracked_selection)
    assert [run.info.status for run in runs(client)] == ["FINISHED"] * 6

    command(*COMPARE, "--steps", 3, settings=tracked_selection)
    names = [run.info.run_name for run in runs(client)]
    assert len(set(names)) == 12 and names[6].startswith("compare, compare.steps=3 (")


def test_a_version_says_what_it_is_and_users_text_stays_text(tracked_run, versioned_run, client, command, tmp_path):
    def version():
        return client.get_model_version("clipsieve", 1)

    odd = "``` <img src=x> [a](b) *c* | @d"
    model = shutil.copytree(tracked_run["model.name"].removeprefix("local-dir:"), tmp_path / f"a\n{odd}")
    settings = tracked_run | {"model.name": str(model), "tracking.ui_url": "http://127.0.0.1:5000"}
    printed = command("run", settings=settings).out
    assert "18 pairs" in version().description and "not been evaluated" in version().description
    for page in ("experiments/1/runs", f"experiments/1/runs/{version().run_id}", "models/clipsieve/versions/1"):
        assert f" http://127.0.0.1:5000/#/{page}?workflowType=machine_learning\n" in printed

    benchmark = {"evaluate.path": toy.write_benchmark(tmp_path / odd)}
    score = clipsieve.run(settings | benchmark)["evaluate"].summary["domain"]["adapted"]
    clipsieve.run(versioned_run | settings)
    text = version().description
    assert all(fact in text for fact in ("colours@v1, 18 pairs", f" {score:.1f} ")) and text.count(odd) == 2
    assert [token.content for token in MarkdownIt().parse(text) if token.type == "inline"][1:] == ["Scores, in points:"]
    assert max(map(len, version().tags.values())) < 300

    client.update_model_version("clipsieve", 1, "Ours for the ward.")
    clipsieve.run(versioned_run | settings | benchmark)
    assert version().description == "Ours for the ward."


def test_a_models_subset_comes_from_the_workdir_where_dvc_cannot_give_it(tracked_run, versioned_run, command, tmp_path):
    def files(folder):
        return {file.name: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}

    settings = tracked_run | {"synthesize.pairs": 3, "synthesize.decoder": "nearest"}
    clipsieve.run(settings)
    clipsieve.run(settings | {"seed": 1}, until="select")
    assert command("subset", "get", "models:/clipsieve/1").status == 0
    assert "version.name" in command("subset", "export", "models:/clipsieve/1").err

    clipsieve.run(versioned_run | settings)
    assert command("subset", "get", "models:/clipsieve/1", "-o", "by_dvc", settings=versioned_run).status == 0
    assert command("subset", "get", "models:/clipsieve@candidate", "-o", "no_repository").status == 0
    by_dvc = files("by_dvc")
    del by_dvc["content.parquet"]
    assert files("clipsieve-1-subset") == files("no_repository") == by_dvc

    shutil.rmtree("work/artifacts/select")
    lost = command("subset", "get", "models:/clipsieve/1", "-o", "lost")
    assert lost.status == 2 and "DVC repository" in lost.err and not (tmp_path / "lost").exists()

import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
from dvc.repo import Repo
from dvc.stage.exceptions import StageCmdFailedError
from ruamel.yaml import YAML

import clipsieve
import toy
from clipsieve import cli
from clipsieve.orchestration.dvc_pipeline import render
from clipsieve.settings.load import load_settings


@pytest.fixture
def called(monkeypatch):
    """The stages that DVC calls. They run in this process, which saves importing torch for each."""
    stages = []

    def run(_shell, line, *, cwd, env, **_):
        stages.append(line.split()[-1])
        with chdir(cwd), patch.dict(os.environ, env):
            if status := cli.main(line.split()[1:]):
                raise StageCmdFailedError(line, status)

    monkeypatch.setattr("dvc.stage.run._run", run)
    return stages


@pytest.fixture
def project(quick_run, command, git, tmp_path, monkeypatch, called):
    settings = quick_run | {"workdir": "work", "pool.path": "../pool", "version.name": "colours"}
    settings["evaluate.path"] = toy.write_benchmark(tmp_path / "colours")
    assert command("init", "repository", settings=settings).status == 0
    git("config", "user.name", "test")
    git("config", "user.email", "test@localhost")
    monkeypatch.chdir("repository")
    with Repo() as repository:
        yield repository


def edit_params(change):
    params = YAML().load(Path("params.yaml"))
    change(params)
    YAML().dump(params, Path("params.yaml"))


def test_the_committed_pipeline_is_the_rendered_one():
    assert (Path(__file__).parents[2] / "dvc.yaml").read_text() == render(), "run `clipsieve dvc render > dvc.yaml`"


def test_each_change_reruns_exactly_the_affected_stages(project, called, git, tmp_path):
    def reproduce():
        """The stages that did work. DVC must have called them, and none that comes before them."""
        before = set(Path("work/artifacts").glob("*/*"))
        called.clear()
        project.reproduce()
        worked = {it.parent.name for it in set(Path("work/artifacts").glob("*/*")) - before} & watched
        assert set(called) & watched == worked
        return worked

    watched = {"embed", "score", "select", "train", "evaluate", "version"}
    assert reproduce() == watched
    assert all(it.cached for it in clipsieve.run().values())
    assert reproduce() == set() and called == ["plan"]

    edit_params(lambda params: params["train"].pop("steps"))
    assert reproduce() == {"train", "evaluate"}
    edit_params(lambda params: params["select"].update(fraction=0.5))
    assert reproduce() == {"select", "train", "evaluate", "version"}
    shards = len(list(Path("work/artifacts/features").iterdir()))
    toy.write_shards(tmp_path / "pool", toy.colour_pairs(25, first=500))
    assert reproduce() == watched
    assert len(list(Path("work/artifacts/features").iterdir())) == shards + 1

    git("tag", "--delete", "colours@v3")
    shutil.rmtree("work/artifacts/evaluate")
    project.reproduce()
    assert "colours@v3" in git("tag") and Path("work/artifacts/evaluate").is_dir()


def test_experiments_metrics_and_plots(project, git):
    project.reproduce()
    git("add", "dvc.lock", "results")
    git("commit", "--quiet", "--message", "Baseline")
    baseline = git("rev-parse", "HEAD")
    assert git("status", "--porcelain") == ""

    project.experiments.run(params=["select.fraction=0.4"], tmp_dir=True, name="aside")
    project.experiments.run(params=["select.fraction=0.5"], name="half")
    assert (git("rev-parse", "HEAD"), git("branch", "--show-current")) == (baseline, "main")
    assert git("tag").split() == ["colours@v1", "colours@v2", "colours@v3"]
    assert len(list(Path("work/artifacts/embed").iterdir())) == 1
    assert all(it.cached for it in clipsieve.run({"select.fraction": 0.4}).values())

    for name, pairs in (("aside", 24), ("workspace", 30)):
        metrics = project.metrics.diff("HEAD", name)["diff"]
        assert metrics["results/select.json"]["pairs"] == {"old": 18, "new": pairs, "diff": pairs - 18}
    curves = project.plots.show()["workspace"]["sources"]["data"]["results/train_curves.csv"]["data"]
    assert all(float(row["loss"]) > 0 for row in curves) and curves


def test_init_keeps_what_the_user_has(command, git, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    git("init", "--quiet")
    for name, text in {".gitignore": "*.log", "params.yaml": "seed: 3\n", "staged.txt": "staged"}.items():
        (folder / name).write_text(text)
    git("add", "staged.txt")

    assert command("init", folder).status == 0
    assert git("status", "--porcelain").splitlines() == ["A  staged.txt", "?? .gitignore", "?? params.yaml"]
    assert (folder / ".gitignore").read_text() == "*.log\n/work/\n"
    assert "committed nothing" in command("init", folder).out
    assert "exists, with other settings" in command("init", folder, settings={"seed": 4}).err
    (folder / "dvc.yaml").write_text("stages: {}\n")
    assert "another pipeline" in command("init", folder).err
    assert load_settings(folder / "params.yaml").seed == 3


def test_a_project_can_be_a_folder_of_a_larger_repository(quick_run, command, git, tmp_path):
    (tmp_path / "repository").mkdir()
    git("init", "--quiet")
    assert command("init", "repository/my project").status == 0
    settings = quick_run | {"version.name": "colours", "version.repository": "repository/my project"}
    clipsieve.run(settings, until="version")
    assert "my project/subsets/colours/data.dvc" in git("ls-files") and git("status", "--porcelain") == ""
    assert command("subset", "get", "colours", settings=settings).status == 0

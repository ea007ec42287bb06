import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import clipsieve
import toy
from clipsieve.pipeline.config.load import settings_from
from clipsieve.pipeline.job import Job
from clipsieve.training.loop import fit
from clipsieve.training.setup import set_up
from clipsieve.training.team import RENDEZVOUS, Team, launched_team

# Uneven shares, and then one caption between two processes, which leaves one of them none.
BATCHES = np.arange(3, 20), np.array([25, 25])


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def results(runs, team):
    """Raw gradients, which Adam would hide a wrong scale in, and then two steps' losses, for each model and loss."""
    found = []
    for values in runs:
        made = set_up(Job(settings_from(values)), team, Path())
        for loss in ("infonce", "sigmoid"):
            recipe = replace(made.recipe, loss=loss, steps=2)
            for rows in BATCHES:
                found.append(made.learner.backward(made.learner.load(rows), recipe))
                found += [parameter.grad.clone() for parameter in made.learner.parameters]
            start = made.learner.weights_now()
            found += [torch.tensor(row["loss"]) for row in fit(made.learner, recipe).curve]
            made.learner.set_weights(start)
    return found


def test_two_processes_give_the_losses_and_gradients_of_one(settings, tiny_clip, tmp_path, monkeypatch):
    settings["train.micro_batch_size"] = 4
    runs = [settings, settings | {"model.name": tiny_clip, "train.scope": "last_blocks", "train.blocks": 1}]
    for values in runs:
        clipsieve.run(values, until="select")
    for name, value in {
        "WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
        RENDEZVOUS: f"file://{tmp_path}/meet",
    }.items():
        monkeypatch.setenv(name, value)
    environment = os.environ | {"RANK": "1", "PYTHONPATH": str(Path(toy.__file__).parent)}
    with (
        subprocess.Popen([sys.executable, __file__, json.dumps(runs)], env=environment) as other,
        launched_team() as team,
    ):
        together = results(runs, team)
    assert other.returncode == 0
    torch.testing.assert_close(together, results(runs, Team()), atol=1e-4, rtol=1e-3)


def test_the_stage_starts_its_own_processes_on_a_pool_of_one_shard(train, tmp_path, stock_embeddings):
    changes = {"pool.path": toy.write_shards(tmp_path / "pool", toy.colour_pairs(110), per_shard=110)}
    mixing = {"train.mix": None, "train.validation": 0.5}
    one, two = train(mixing), train(changes | mixing | {"train.processes": 2})
    assert not two.cached
    assert two.summary["mix"] == one.summary["mix"]
    assert two.summary["loss"] == pytest.approx(one.summary["loss"], abs=1e-4)
    torch.testing.assert_close(*(stock_embeddings(f"local-dir:{it.path}") for it in (one, two)), atol=1e-4, rtol=0)


if __name__ == "__main__":
    with launched_team() as second:
        results(json.loads(sys.argv[1]), second)

import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import clipsieve
import toy
from clipsieve.errors import ServiceError
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.training.loop import fit
from clipsieve.training.setup import set_up
from clipsieve.training.team import RENDEZVOUS, Team, launched_team, local_team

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


def test_a_follower_that_fails_before_it_joins_ends_the_run(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    monkeypatch.setattr("clipsieve.training.team.PATIENCE", timedelta(seconds=5))
    with pytest.raises(ServiceError, match="failed to start"), local_team(2, settings_from({})):
        pass


@pytest.fixture
def nccl(monkeypatch):
    """Stands in for NCCL, where only an abort ends a wait for a process that will never come."""
    aborted = threading.Event()
    for name, value in {
        "cuda.is_available": lambda: True,
        "cuda.set_device": lambda device: None,
        "distributed.init_process_group": lambda *_, **__: None,
        "distributed.get_backend": lambda: "nccl",
        "distributed.group": SimpleNamespace(WORLD=SimpleNamespace(abort=aborted.set)),
        "distributed.distributed_c10d._abort_process_group": aborted.set,
        "distributed.destroy_process_group": lambda: pytest.fail("this would wait for the others"),
    }.items():
        monkeypatch.setattr(f"torch.{name}", value)
    return aborted


def test_a_process_that_fails_does_not_wait_for_the_others(nccl, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(MemoryError), launched_team():
        raise MemoryError
    assert nccl.is_set()


def test_the_leader_stops_waiting_for_a_follower_that_failed(nccl, tmp_path, monkeypatch):
    follower = tmp_path / "follower"
    follower.write_text('#!/bin/sh\ntouch "$CLIPSIEVE_READY"\nsleep 1\nexit 1\n')
    follower.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(follower))
    with pytest.raises(ServiceError, match=r"failed \(see"), local_team(2, settings_from({})):
        assert nccl.wait(30)


if __name__ == "__main__":
    with launched_team() as second:
        results(json.loads(sys.argv[1]), second)

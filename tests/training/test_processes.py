import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import clipsieve
import toy
from clipsieve.errors import ServiceError, UserError
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import phases_of
from clipsieve.training.launcher import launch
from clipsieve.training.loop import fit
from clipsieve.training.process_group import ProcessGroup, join_process_group

# Uneven shares, and then one caption between two processes, which leaves one of them none.
BATCHES = np.arange(3, 20), np.array([25, 25])

FAILING = """
import time
from clipsieve import UserError

def work(group):
    time.sleep(0 if group.rank else 3600)
    raise UserError(f"too large for rank {group.rank}")
"""


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@patch("clipsieve.stages.anchors.FAR", 0)
@patch("clipsieve.training.merging.FEWEST_TOKENS", 6)
def results(runs, group):
    """Raw gradients, which Adam would hide a wrong scale in, and then two steps' losses, for each model and loss."""
    found = []
    for values in runs:
        made = phases_of(Job(settings_from(values)), group, Path())[-1]
        assert made.sources.anchors or not made.after
        for loss in ("infonce", "sigmoid"):
            recipe = replace(made.recipe, loss=loss, steps=2)
            for rows in BATCHES:
                found.append(made.learner.backward(made.learner.load(rows), recipe))
                found += [parameter.grad.clone() for parameter in made.learner.parameters if parameter.requires_grad]
            start = made.learner.weights_now()
            found += [torch.tensor(row["loss"]) for row in fit(made.learner, recipe).curve]
            made.learner.set_weights(start)
    return found


def test_two_processes_give_the_losses_and_gradients_of_one(settings, tiny_clip, tmp_path, monkeypatch):
    settings["train.micro_batch_size"] = 4
    runs = [settings, settings | {"model.name": tiny_clip, "train.scope": "last_blocks", "train.blocks": 1}]
    two_colours = [pair for pair in toy.colour_pairs(64, first=1000) if "red" in pair[2] or "green" in pair[2]]
    runs.append(settings | {"train.scope": "auto", "target.path": toy.write_shards(tmp_path / "target", two_colours)})
    for values in runs:
        clipsieve.run(values, until="select")
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    environment = os.environ | {"RANK": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    rendezvous = (tmp_path / "rendezvous").as_uri()
    with (
        subprocess.Popen([sys.executable, __file__, json.dumps(runs), rendezvous], env=environment) as other,
        join_process_group(rendezvous) as group,
    ):
        together = results(runs, group)
    assert other.returncode == 0
    torch.testing.assert_close(together, results(runs, ProcessGroup()), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("scope", ["full", "auto"])
def test_the_stage_starts_its_own_processes_on_a_pool_of_one_shard(train, tmp_path, stock_embeddings, scope):
    changes = {"pool.path": toy.write_shards(tmp_path / "pool", toy.colour_pairs(110), per_shard=110)}
    mixing = {"train.scope": scope, "train.mix": None, "train.validation": 0.5}
    one, two = train(mixing), train(changes | mixing | {"train.processes": 2})
    assert not two.cached
    assert two.summary["mix"] == one.summary["mix"]
    assert two.summary["loss"] == pytest.approx(one.summary["loss"], abs=1e-4)
    torch.testing.assert_close(*(stock_embeddings(f"local-dir:{run.path}") for run in (one, two)), atol=1e-4, rtol=0)


def test_a_rank_that_fails_before_it_joins_ends_the_run(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(ServiceError, match="failed to start"):
        launch(print, 2)


def test_a_failed_rank_ends_one_that_waits_for_it_and_gives_the_only_message(tmp_path, monkeypatch, capfd):
    """Rank 0 sleeps, as it would in a sum under NCCL, which never notices that a process is gone."""
    (tmp_path / "failing.py").write_text(FAILING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    with pytest.raises(UserError, match="too large for rank 1"):
        launch(import_module("failing").work, 2)
    assert capfd.readouterr() == ("", "")
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent is gone")
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_ranks_write_a_checkpoint_and_end_with_their_launcher(settings, tmp_path, stop, status):
    clipsieve.run(settings, until="select")
    (params := tmp_path / "params.yaml").write_text(json.dumps(settings | {"train.processes": 2, "train.steps": 10**5}))
    # The ranks say when they train, and they hold standard error open for as long as they live.
    (tmp_path / "sitecustomize.py").write_text(
        "import clipsieve.progress\nclipsieve.progress.SECONDS_BETWEEN_LINES = 0"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "clipsieve", "stage", "train", "-p", params]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        next(line for line in launcher.stderr if "pairs," in line)
        launcher.send_signal(stop)
        assert "Traceback" not in launcher.stderr.read()
    assert launcher.returncode == status
    assert torch.load(next((tmp_path / "work" / "partial").rglob("checkpoint*.pt")))["curve"]


@pytest.fixture
def nccl(monkeypatch):
    """Stands in for NCCL, where only an abort ends a wait for a process that will never come."""
    aborted = threading.Event()
    for name, value in {
        "cuda.is_available": lambda: True,
        "cuda.set_device": lambda device: None,
        "distributed.init_process_group": lambda *_, **__: None,
        "distributed.distributed_c10d._abort_process_group": aborted.set,
        "distributed.destroy_process_group": lambda: pytest.fail("this would wait for the others"),
    }.items():
        monkeypatch.setattr(f"torch.{name}", value)
    return aborted


def test_a_process_that_fails_does_not_wait_for_the_others(nccl, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(MemoryError), join_process_group():
        raise MemoryError
    assert nccl.is_set()


if __name__ == "__main__":
    with join_process_group(sys.argv[2]) as second:
        results(json.loads(sys.argv[1]), second)

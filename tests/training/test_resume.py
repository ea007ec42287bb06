import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from clipsieve import UserError
from clipsieve.training.learner import Learner
from clipsieve.training.recipe import Recipe


class Killed(BaseException):
    pass


def weights(result):
    return load_file(result.path / "open_clip_model.safetensors")


@pytest.fixture
def watch(monkeypatch):
    """Notes the rows of each step, and calls `at_step[n]` once, as the nth is being computed."""
    rows, at_step, backward = [], {}, Learner.backward

    def watched(learner, batch, recipe):
        at_step.pop(len(rows) + 1, lambda _: None)(learner)
        rows.append(batch.rows.tolist())
        return backward(learner, batch, recipe)

    monkeypatch.setattr(Learner, "backward", watched)
    return rows, at_step


def kill(_learner):
    raise Killed


def terminate(_learner):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("scope", "stop", "minutes"), [("full", kill, 0), ("last_blocks", terminate, 10), ("heads", terminate, 10)]
)
def test_a_run_stopped_in_its_second_epoch_resumes_to_the_same_weights(train, watch, tmp_path, scope, stop, minutes):
    rows, at_step = watch
    changes = {"train.scope": scope, "train.blocks": 1, "train.steps": 10, "train.checkpoint_minutes": minutes}
    changes |= {"train.loss": "sigmoid", "train.mix": 0.5}
    straight = train(changes | {"workdir": str(tmp_path / "straight")})
    at_step[10 + 7] = stop
    with pytest.raises(Killed if stop is kill else SystemExit) as stopped:
        train(changes)
    assert stop is kill or stopped.value.code == 143
    assert not (tmp_path / "work" / "artifacts" / "train").exists()

    resumed = train(changes)
    assert resumed.summary["resumed_at"] == 6
    assert rows[10:] == rows[:10]
    torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
    assert len({(run.path / "log" / "curves.csv").read_text() for run in (straight, resumed)}) == 1


@pytest.mark.parametrize("step", [3, 6])
def test_a_non_finite_step_stops_the_run_and_is_never_saved(train, watch, tmp_path, step):
    _, at_step = watch
    at_step[step] = lambda learner: learner.weights.fill_(torch.nan)
    with pytest.raises(UserError, match=rf"non-finite value at step {step}.*lower train\.learning_rate"):
        train({"train.checkpoint_minutes": 0})
    assert not (tmp_path / "work" / "artifacts" / "train").exists()
    saved = torch.load(next((tmp_path / "work" / "partial").rglob("checkpoint*")))
    assert len(saved["curve"]) == step - 1
    assert all(tensor.isfinite().all() for tensor in saved["weights"])


def test_weights_ruined_by_the_last_step_are_not_exported(train):
    with pytest.raises(UserError, match="non-finite"):
        train({"train.steps": 1, "train.learning_rate": 1e30})


@given(st.integers(2, 200), st.integers(2, 64), st.integers(0, 30))
def test_each_epoch_holds_each_pair_once_and_any_step_can_be_the_first(pairs, batch_size, first):
    recipe = Recipe.for_pairs(pairs, "full", epochs=2, batch_size=batch_size)
    batches = list(recipe.batches(pairs))
    assert len(batches) == recipe.steps
    assert all(2 <= len(batch) <= max(batch_size, 3) for batch in batches)
    assert (np.sort(np.concatenate(batches).reshape(2, pairs)) == np.arange(pairs)).all()
    first = min(first, recipe.steps)
    assert [rows.tolist() for rows in recipe.batches(pairs, first)] == [rows.tolist() for rows in batches[first:]]

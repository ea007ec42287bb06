"""The training loop of every scope."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.nn.utils import get_total_norm

from clipsieve.errors import UserError
from clipsieve.io.prefetch import map_ahead
from clipsieve.progress import log, progress
from clipsieve.training.checkpoints import Checkpoints, State
from clipsieve.training.learner import Learner
from clipsieve.training.recipe import Recipe

BETAS, EPSILON = (0.9, 0.98), 1e-6


@dataclass(frozen=True)
class History:
    curve: list[dict[str, float]]  # a row for each step
    resumed_at: int


def fit(
    learner: Learner, recipe: Recipe, checkpoints: Checkpoints | None = None, show_progress: bool = False
) -> History:
    """Train on the rows that have a weight, from the checkpoint if there is one. Stops on a non-finite value."""
    checkpoints = checkpoints or Checkpoints()
    pairs = len(learner.weights)
    matrices = [parameter for parameter in learner.parameters if parameter.ndim > 1]
    others = [parameter for parameter in learner.parameters if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, eps=EPSILON, fused=True)
    curve: list[dict[str, float]] = []
    if saved := checkpoints.read():
        learner.set_weights(saved.pop("weights"))
        optimizer.load_state_dict(saved.pop("optimizer"))
        curve = saved["curve"]
    resumed_at = len(curve)
    if resumed_at:
        log.info("train: resumed after step %d of %d", resumed_at, recipe.steps)

    def state() -> State:
        require_finite(float(get_total_norm(learner.parameters, math.inf).detach()), len(curve))
        return {"weights": learner.weights_now(), "optimizer": optimizer.state_dict(), "curve": curve}

    batches = map_ahead(learner.load, recipe.batches(pairs, resumed_at), ahead=1)
    pairs_left = (recipe.steps - resumed_at) * len(next(recipe.batches(pairs)))
    bar = progress("train", pairs_left, "pairs") if show_progress else nullcontext(lambda _: None)
    with checkpoints.guarding(state), bar as advance:
        for step in range(resumed_at, recipe.steps):
            with checkpoints.weights_unchanged():
                batch = next(batches)
                loss = float(learner.backward(batch, recipe))
                gradients = [parameter.grad for parameter in learner.parameters if parameter.grad is not None]
                gradient_norm = float(get_total_norm(gradients))
            require_finite(loss + gradient_norm, step + 1)
            rate, scale = recipe.learning_rate_at(step), float(learner.heads.log_scale.detach().exp())
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            learner.limit_scale()
            curve.append({"step": step + 1, "loss": loss, "learning_rate": rate, "logit_scale": scale})
            checkpoints.after_step(learner.device, last=len(curve) == recipe.steps)
            advance(len(batch.rows))
    optimizer.zero_grad()
    return History(curve, resumed_at)


def require_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"training gave a non-finite value at step {step}, so no model was written; "
            "lower train.learning_rate, or set train.precision=fp32"
        )

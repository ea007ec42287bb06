"""Trains each phase in turn, mixes its weights with those that it started from, and exports the result."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from safetensors.torch import save_file

from clipsieve.features.stored import HEADS_FILE
from clipsieve.models.split import save_joined
from clipsieve.store.artifacts import Summary
from clipsieve.training.checkpoints import Checkpoints
from clipsieve.training.interpolation import choose_mix, set_mix, trade_off
from clipsieve.training.loop import fit, require_finite
from clipsieve.training.phase import Phase
from clipsieve.training.record import Outcome, summary_of, write_record
from clipsieve.training.scopes import needs_images, pairs_are_cheap

REFIT_SHARE = 0.02  # fewer validation pairs than this share of the training pairs are not worth a second fit


def adapt(make_phases: Callable[..., list[Phase]], base_name: str, out: Path | None) -> Summary:
    """Every rank calls this. Only the one that is given `out` writes.

    Where that pays, the first fit only chooses the mixes, and a second one also learns from the validation pairs.
    """
    phases = make_phases(validate=True)
    outcomes = list(map(_train, phases))
    if _refits(phases):
        del phases  # or two models, and two caches of frozen blocks, would be in memory at once
        gc.collect()
        phases = make_phases(validate=False)
        outcomes = [
            replace(_train(phase, trial.mix), scores=trial.scores, held_out=trial.held_out)
            for phase, trial in zip(phases, outcomes, strict=True)
        ]
    last = phases[-1]
    if last.logit_bias is not None:  # InfoNCE ignores it, and a mix of two good ones need not be good
        last.learner.fit_logit_bias(replace(last.recipe, mask_same_caption=True))
    if out:
        _export(last, out)
        write_record(out, base_name, phases, outcomes)
    return summary_of(phases, outcomes)


def _refits(phases: list[Phase]) -> bool:
    """Whether to train again with the validation pairs. The backbone does so only for the precious target's."""
    train, domain = phases[-1].settings, phases[0].sources.validation.get("domain")
    if not (pairs_are_cheap(train) and domain and domain.features):
        return False
    if len(domain.features) < REFIT_SHARE * len(phases[0].weights):
        return False
    return train.trains_on("target") if domain.features.role == "target" else not needs_images(train)


def _train(phase: Phase, mix: float | None = None) -> Outcome:
    """Leaves the learner at the mix."""
    learner, recipe = phase.learner, phase.recipe
    learner.init_logit_bias(recipe)
    base = learner.weights_now()

    def first_batch_loss() -> float:
        return learner.loss(learner.load(next(recipe.batches(len(phase.weights)))), recipe)

    before = first_batch_loss() if phase.scope.holds_text_head else None  # whose steps' losses are of noisy inputs
    # One process trains a head. Any others wait here, one behind the other, and then find its last checkpoint.
    with nullcontext() if phase.scope.trains_backbone else FileLock(phase.scratch / "fit.lock"):
        history = fit(learner, recipe, Checkpoints(phase.scratch, phase.settings.checkpoint_minutes, phase.group), True)
    require_finite(after := first_batch_loss(), recipe.steps)

    adapted, held_out = learner.adapted_weights(base), {name: phase.rows[name] for name in phase.sources.validation}
    scores = trade_off(learner, base, adapted, held_out) if held_out else []
    if scores:  # a later phase that does not help is undone
        mix = choose_mix(scores, phase.settings.max_forgetting, may_be_zero=phase.after is not None)
    elif mix is None:
        mix = phase.settings.mix or learner.mixes[-1]
    set_mix(learner, base, adapted, mix)
    loss = {"before": history.curve[0]["loss"] if before is None else before, "after": after}
    return Outcome(history, loss, mix, scores, {name: len(rows) for name, rows in held_out.items()})


def _export(phase: Phase, out: Path) -> None:
    model, heads = phase.model, phase.trained_heads()
    if model.backbone.logit_bias is not None:
        model.backbone.logit_bias.data.fill_(phase.learner.bias.item())
    save_joined(model, heads, out)
    if not phase.scope.trains_backbone:
        (out / "heads").mkdir()
        save_file(vars(heads), out / "heads" / HEADS_FILE)

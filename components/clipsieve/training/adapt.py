"""Trains a learner, mixes it with the base model, and writes the result with its card and its curves."""

import csv
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from clipsieve.features.stored import HEADS_FILE
from clipsieve.methods.heads import Heads
from clipsieve.models.card import write_card
from clipsieve.models.split import save_joined
from clipsieve.store.artifacts import Summary
from clipsieve.training.checkpoints import Checkpoints
from clipsieve.training.interpolation import choose_mix, set_mix, trade_off
from clipsieve.training.loop import History, fit, require_finite
from clipsieve.training.phase import Phase

REFIT_SHARE = 0.02  # fewer validation pairs than this share of the training pairs are not worth a second fit


def adapt(phase: Phase, base_name: str, out: Path | None, on_all_pairs: Callable[[], Phase] | None = None) -> Summary:
    """Every rank calls this. Only the one that is given `out` writes.

    With `on_all_pairs`, the first fit only chooses the mix, and a second one also learns from the validation pairs.
    """
    held_out = phase.validation_rows()
    base, history, loss = _fit(phase)
    adapted = phase.learner.weights_now()
    scores = trade_off(phase.learner, base, adapted, held_out) if held_out else []
    mix = choose_mix(scores, phase.settings.max_forgetting) if scores else phase.settings.mix or 1.0
    if on_all_pairs and len(held_out.get("domain", ())) >= REFIT_SHARE * len(phase.weights):
        phase = on_all_pairs()
        base, history, loss = _fit(phase)
        adapted = phase.learner.weights_now()
    set_mix(phase.learner, base, adapted, mix)
    if phase.logit_bias is not None:  # InfoNCE ignores it, and a mix of two good ones need not be good
        phase.learner.fit_logit_bias(replace(phase.recipe, mask_same_caption=True))

    at_mix = {row["mix"]: row for row in scores}
    validation = {
        name: {"pairs": len(rows), "base": at_mix[0][name], "adapted": at_mix[mix][name]}
        for name, rows in held_out.items()
    }
    summary = _summary(phase, history, loss, validation, mix)
    if out:
        _export(phase, out)
        write_card(out, base_name, summary, scores)
        _write_csv(out / "log" / "curves.csv", history.curve, list(history.curve[0]))
        if scores:
            _write_csv(
                out / "log" / "tradeoff.csv", scores, ["mix", "domain", "general", "general_error", "domain_loss"]
            )
    return summary


def _fit(phase: Phase) -> tuple[list[Tensor], History, Summary]:
    """The weights before training, its history, and the loss on the first batch before and after it."""
    learner, recipe = phase.learner, phase.recipe
    learner.init_logit_bias(recipe)
    base = learner.weights_now()
    checkpoints = Checkpoints(phase.scratch, phase.settings.checkpoint_minutes, phase.group)

    def first_batch_loss() -> float:
        return learner.loss(learner.load(next(recipe.batches(len(phase.weights)))), recipe)

    before = first_batch_loss() if phase.scope.anchored else None  # the first step's loss, but for its noise
    history = fit(learner, recipe, checkpoints, show_progress=True)
    require_finite(after := first_batch_loss(), recipe.steps)
    return base, history, {"before": history.curve[0]["loss"] if before is None else before, "after": after}


def _export(phase: Phase, out: Path) -> None:
    model, heads = phase.model, phase.learner.heads_now()
    if phase.past_heads:
        heads = Heads(model.heads.image @ heads.image, model.heads.text @ heads.text, heads.log_scale)
    if model.backbone.logit_bias is not None:
        model.backbone.logit_bias.data.fill_(phase.learner.bias.item())
    save_joined(model, heads, out)
    if not phase.scope.trains_backbone:
        (out / "heads").mkdir()
        save_file(vars(heads), out / "heads" / HEADS_FILE)


def _summary(phase: Phase, history: History, loss: Summary, validation: Summary, mix: float) -> Summary:
    recipe, scope, pairs = phase.recipe, phase.settings.scope, sum(phase.sizes.values())
    origins = ", ".join(f"{name} {count:,}" for name, count in phase.sizes.items())
    headline = f"{scope}: {recipe.steps:,} steps on {pairs:,} pairs ({origins}); "
    headline += f"loss {loss['before']:.3f} to {loss['after']:.3f}"
    if validation:
        changes = ", ".join(f"{name} {row['base']:.1f} to {row['adapted']:.1f}" for name, row in validation.items())
        headline += f"\nmix {mix:g}, chosen on validation pairs: {changes}"
    return {
        "scope": scope,
        "objective": recipe.loss,
        "pairs": pairs,
        "sources": phase.sizes,
        "steps": recipe.steps,
        "resumed_at": history.resumed_at,
        "batch_size": min(recipe.batch_size, pairs),
        "learning_rate": recipe.learning_rate,
        "loss": loss,
        "mix": mix,
        "validation": validation,
        "headline": headline,
    }


def _write_csv(file: Path, rows: list[dict[str, float]], columns: list[str]) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, columns)
        writer.writeheader()
        writer.writerows(rows)

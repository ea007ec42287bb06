"""Trains a learner, mixes it with the base model, and writes the result with its card and its curves."""

import csv
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from clipsieve.methods.heads import Heads
from clipsieve.models.card import write_card
from clipsieve.models.split import save_joined
from clipsieve.store.artifacts import Summary
from clipsieve.training.checkpoints import Checkpoints
from clipsieve.training.interpolation import Scores, choose_mix, set_mix, trade_off
from clipsieve.training.loop import History, fit, require_finite
from clipsieve.training.phase import Phase


def adapt(phase: Phase, base_name: str, out: Path | None) -> Summary:
    """Every rank calls this. Only the one that is given `out` writes."""
    learner, recipe, train, validation = phase.learner, phase.recipe, phase.settings, phase.validation_rows()
    learner.init_logit_bias(recipe)
    base = learner.weights_now()
    checkpoints = Checkpoints(phase.scratch, train.checkpoint_minutes, phase.group)
    history = fit(learner, recipe, checkpoints, show_progress=True)
    loss_after = learner.loss(learner.load(next(recipe.batches(len(phase.weights)))), recipe)  # on the first batch
    require_finite(loss_after, recipe.steps)

    adapted = learner.weights_now()
    scores = trade_off(learner, base, adapted, validation) if validation else []
    mix = choose_mix(scores, train.max_forgetting) if scores else train.mix or 1.0
    set_mix(learner, base, adapted, mix)
    if phase.logit_bias is not None:  # InfoNCE ignores it, and a mix of two good ones need not be good
        learner.fit_logit_bias(replace(recipe, mask_same_caption=True))

    summary = _summary(phase, history, loss_after, scores, mix)
    if out:
        _export(phase, out)
        write_card(out, base_name, summary, scores)
        _write_csv(out / "log" / "curves.csv", history.curve, list(history.curve[0]))
        if scores:
            _write_csv(out / "log" / "tradeoff.csv", scores, ["mix", "domain", "general", "general_error"])
    return summary


def _export(phase: Phase, out: Path) -> None:
    model, heads = phase.model, phase.learner.heads_now()
    if phase.past_heads:
        heads = Heads(model.heads.image @ heads.image, model.heads.text @ heads.text, heads.log_scale)
    if model.backbone.logit_bias is not None:
        model.backbone.logit_bias.data.fill_(phase.learner.bias.item())
    save_joined(model, heads, out)
    if not phase.scope.trains_backbone:
        (out / "heads").mkdir()
        save_file(vars(heads), out / "heads" / "heads.safetensors")


def _summary(phase: Phase, history: History, loss_after: float, scores: list[Scores], mix: float) -> Summary:
    recipe, scope, pairs = phase.recipe, phase.settings.scope, sum(phase.sizes.values())
    loss_before = history.curve[0]["loss"]
    origins = ", ".join(f"{name} {count:,}" for name, count in phase.sizes.items())
    headline = (
        f"{scope}: {recipe.steps:,} steps on {pairs:,} pairs ({origins}); loss {loss_before:.3f} to {loss_after:.3f}"
    )
    at_mix = {row["mix"]: row for row in scores}
    validation = {
        name: {"pairs": len(rows), "base": at_mix[0][name], "adapted": at_mix[mix][name]}
        for name, rows in phase.validation_rows().items()
    }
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
        "loss": {"before": loss_before, "after": loss_after},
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

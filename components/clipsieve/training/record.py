"""What training leaves beside the weights: its summary, the model card, the curves, and the pairs of each phase."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.models.card import write_card
from clipsieve.store.artifacts import Summary
from clipsieve.training.interpolation import Scores
from clipsieve.training.loop import History
from clipsieve.training.phase import Phase
from clipsieve.training.sources import Part

PAIRS_SCHEMA = pa.schema({"phase": pa.string(), "source": pa.string(), "uid": pa.large_string()}, {"format": "1"})


@dataclass(frozen=True)
class Outcome:
    """Of one phase."""

    history: History
    loss: Summary  # on the first batch, before and after
    mix: float
    scores: list[Scores]
    held_out: dict[str, int]


def summary_of(phases: Sequence[Phase], outcomes: Sequence[Outcome]) -> Summary:
    """The last phase's, with the steps of all. The first phase sees every pair that any does."""
    each = {phase.scope.learns: _of_phase(phase, outcome) for phase, outcome in zip(phases, outcomes, strict=True)}
    first, last = each[phases[0].scope.learns], each[phases[-1].scope.learns]
    return last | {
        "scope": phases[-1].settings.scope,
        "objective": phases[-1].recipe.loss,
        "pairs": first["pairs"],
        "sources": first["sources"],
        "steps": sum(phase.recipe.steps for phase in phases),
        "validation": {
            name: row | {"base": first["validation"][name]["base"]} for name, row in last["validation"].items()
        },
        "phases": each,
        "headline": "\n".join(_headline(*item) for item in each.items()),
    }


def write_record(out: Path, base_name: str, phases: Sequence[Phase], outcomes: Sequence[Outcome]) -> None:
    (out / "log").mkdir()
    write_card(out, base_name, summary_of(phases, outcomes), outcomes[-1].scores)
    steps = [row for outcome in outcomes for row in outcome.history.curve]
    _write_csv(out / "log" / "curves.csv", [row | {"step": step} for step, row in enumerate(steps, 1)], list(steps[0]))
    if scores := outcomes[-1].scores:
        _write_csv(out / "log" / "tradeoff.csv", scores, ["mix", "domain", "general", "general_error", "domain_loss"])
    with pq.ParquetWriter(out / "log" / "pairs.parquet", PAIRS_SCHEMA) as writer:
        for phase in phases:
            for name, part in _parts_seen(phase).items():
                if part.features is not None:  # generated pairs are all of the synthesize stage's
                    for uids in part.features.all_uids():
                        labels = (pa.repeat(label, len(uids)) for label in (phase.scope.learns, name))
                        writer.write(pa.table([*labels, uids], PAIRS_SCHEMA.names).cast(PAIRS_SCHEMA))


def _parts_seen(phase: Phase) -> dict[str, Part]:
    """The text head's anchors shape it too, though they are never in a batch."""
    parts, far = phase.sources.parts(), phase.sources.far
    held_by_far_pairs = phase.scope.anchored and phase.anchors and phase.anchors.far_pairs
    return parts | {"anchors": far} if far and held_by_far_pairs else parts


def _of_phase(phase: Phase, outcome: Outcome) -> Summary:
    at_mix, recipe = {row["mix"]: row for row in outcome.scores}, phase.recipe
    return {
        "pairs": len(phase.weights),
        "sources": phase.sizes,
        "steps": recipe.steps,
        "resumed_at": outcome.history.resumed_at,
        "batch_size": min(recipe.batch_size, len(phase.weights)),
        "learning_rate": recipe.learning_rate,
        "loss": outcome.loss,
        "mix": outcome.mix,
        "validation": {
            name: {"pairs": pairs, "base": at_mix[0][name], "adapted": at_mix[outcome.mix][name]}
            for name, pairs in outcome.held_out.items()
        },
    }


def _headline(learns: str, phase: Summary) -> str:
    origins = ", ".join(f"{name} {count:,}" for name, count in phase["sources"].items())
    headline = f"{learns}: {phase['steps']:,} steps on {phase['pairs']:,} pairs ({origins}); "
    headline += "loss {before:.3f} to {after:.3f}".format(**phase["loss"])
    if changes := [f"{name} {row['base']:.1f} to {row['adapted']:.1f}" for name, row in phase["validation"].items()]:
        headline += f"\nmix {phase['mix']:g}, chosen on validation pairs: {', '.join(changes)}"
    return headline


def _write_csv(file: Path, rows: list[dict[str, float]], columns: list[str]) -> None:
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, columns)
        writer.writeheader()
        writer.writerows(rows)

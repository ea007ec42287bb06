"""sketch: the directions in the heads that help the target, one for each gradient score that is wanted."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.selection.scorers import Scorer, needed_scorers
from clipsieve.stages import score, train
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary
from clipsieve.training.recipe import Recipe

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

CHECKPOINTS, STEPS_BETWEEN_CHECKPOINTS = 3, 50  # for TracIn


def key(job: "Job") -> object:
    settings, scorers, recipes = job.settings.sketch, _gradient_scorers(job), _checkpoint_recipes(job)
    used = {"batch_size", "sample"} if recipes else {"batch_size"}
    if solved := [scorer for scorer in scorers.values() if scorer.sketch == "solution"]:
        # `jl` hands over to `exact` if the heads turn out to have no more parameters than the sketch has rows.
        used |= {"sample", "ridge", "solver", "max_steps", "tolerances"}
        used |= {"dim"} if settings.solver == "jl" else set()
        used |= {"alpha" for scorer in solved if scorer.alpha is None}
    trainings = [(asdict(recipe), train.DEFINITION.revision) for recipe in recipes]
    return list(scorers), {name: getattr(settings, name) for name in used}, trainings, job.settings.seed


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.selection.directions import sketch_target
    from clipsieve.training.heads import train_heads

    pool, target = job.features("pool"), job.domain()
    trainings = [partial(train_heads, recipe=recipe) for recipe in _checkpoint_recipes(job)]
    sketch, solutions = sketch_target(pool, target, _gradient_scorers(job), job.settings.sketch, trainings)
    sketch.save(out)

    summary: Summary = {name: {"ridge": solution.ridge} for name, solution in solutions.items()}
    lines = []
    for name, solution in solutions.items():
        if residuals := solution.residuals:
            summary[name] |= {"steps": len(residuals), "residual": residuals[-1]}
            lines.append(f"{name}: solved in {len(residuals)} steps, to a residual of {residuals[-1]:.2%}")
        else:
            lines.append(f"{name}: solved in {job.settings.sketch.dim:,} dimensions")
    return summary | {"headline": "\n".join(lines) or "the target's mean gradient"}


def _gradient_scorers(job: "Job") -> dict[str, Scorer]:
    scorers = needed_scorers(job.settings.score, job.settings.select)
    return {name: scorer for name, scorer in scorers.items() if scorer.sketch}


def _checkpoint_recipes(job: "Job") -> list[Recipe]:
    """The training from each checkpoint to the next, if a score wants any."""
    if not any(scorer.sketch == "checkpoints" for scorer in _gradient_scorers(job).values()):
        return []
    return [Recipe(steps=STEPS_BETWEEN_CHECKPOINTS, seed=job.settings.seed + leg) for leg in range(1, CHECKPOINTS)]


# The score stage's check shows a missing target here too, when the run ends with this stage.
DEFINITION = Definition(is_on=lambda job: bool(_gradient_scorers(job)), check=score.check, key=key, run=run)

"""Roughly what training will cost, before anything has run. Imports no torch."""

from clipsieve.settings import Settings
from clipsieve.training.recipe import RecipeRule
from clipsieve.training.scopes import FEWEST_FOR_BACKBONE, head_phase, scope_named, settled


def training_cost(settings: Settings, pool: int, target: int) -> float:
    """As a number of pairs that take as long to embed. The whole pool is taken to be clean and in reach."""
    train = settled(settings)
    scope, from_target = scope_named(train.scope), target * train.trains_on("target")
    subset = settings.select.budget(pool)
    from_pool = {"reach": pool, "pool": pool, "target": 0, "synthetic": settings.synthesize.pairs}
    pairs = from_pool.get(train.data or "", subset) + from_target
    phases = [(train, pairs)]
    if scope.after_heads:
        for_backbone = min(pairs, max(subset + from_target, FEWEST_FOR_BACKBONE)) if train.data == "reach" else pairs
        phases = [(head_phase(train), pairs), (train, for_backbone)]

    cost = 0.0
    for phase, count in phases:
        recipe = RecipeRule.for_settings(phase, settings.seed).recipe(max(2, count))
        once, each_pair, each_pass = scope_named(phase.scope).cost
        cost += once + each_pair * count + each_pass * recipe.steps * min(recipe.batch_size, count)
    return cost

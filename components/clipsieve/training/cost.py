"""Roughly what training will cost, before anything has run. Imports no torch."""

from clipsieve.settings import Settings
from clipsieve.training.recipe import RecipeRule
from clipsieve.training.scopes import FEWEST_FOR_BACKBONE, phase_settings, scope_named, settled


def training_cost(settings: Settings, pool: int, target: int) -> float:
    """As a number of pairs that take as long to embed. The whole pool is taken to be clean and in reach."""
    train = settled(settings)
    from_target = target * train.trains_on("target")
    subset = settings.select.budget(pool)
    from_pool = {"reach": pool, "pool": pool, "target": 0, "synthetic": settings.synthesize.pairs}
    pairs = from_pool.get(train.data or "", subset) + from_target
    topped_up = min(pairs, max(subset + from_target, FEWEST_FOR_BACKBONE))
    counts = pairs, topped_up if train.data == "reach" else pairs

    cost = 0.0
    for phase, count in zip(phase_settings(train), counts, strict=False):
        recipe = RecipeRule.for_settings(phase, settings.seed).recipe(max(2, count))
        once, each_pair, each_pass = scope_named(phase.scope).cost
        cost += once + each_pair * count + each_pass * recipe.steps * min(recipe.batch_size, count)
    return cost

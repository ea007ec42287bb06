"""The table of selectors. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Selector:
    score: str | None = None  # the entry of `score.methods` that it reads
    column: str | None = None  # the column of that score that it ranks by


SELECTORS: dict[str, Selector] = {
    **{name: Selector() for name in ("coverage", "random", "k_center", "herding")},
    "clip": Selector("clip", "clip_score"),
    **{name: Selector("chips", name) for name in ("chips", "alignment", "alignment_learnability")},
    **{name: Selector(name, name) for name in ("chips_image", "chips_text", "dot", "tracin", "trak", "negclip")},
    **{name: Selector("normsim", "normsim") for name in ("normsim", "negclip_normsim")},
    "kl": Selector("kl", "kl_text"),
    **{f"{k}_{side}": Selector("kl", f"{k}_{side}") for k in ("kl", "klr", "dc", "dw") for side in ("text", "image")},
    **{name: Selector("prompt", "prompt_score") for name in ("prompt", "iwl")},
}

"""Each reason for a pair's fate and each score, in the words of the report and of the review page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    label: str
    series: str  # its class in `palette.css`
    why: str


REASONS = {
    "picked": Reason("Selected", "subset", "The selector picked it."),
    "earlier_subset": Reason("Selected earlier", "subset", "It is in the earlier subset that this one extends."),
    "kept_by_decision": Reason("Kept by decision", "kept_by_decision", "A decision put it in the subset."),
    "replacement": Reason("Replacement", "subset", "It was next in line when a decision dropped a pick."),
    "filler": Reason("Filler", "filler", "It is selected only to fill select.fraction, since better pairs ran out."),
    "budget": Reason("Beyond the budget", "budget", "It is clean, but the subset was full before its turn came."),
    "out_of_reach": Reason("Out of the target's reach", "out_of_reach", "It is too unlike the target to be of use."),
    "screened": Reason("Screened out", "screened", "Its caption is unlike the domain's, so it was not embedded."),
    "gate": Reason("Below the gate", "gate", "It did too badly on the score in select.gate to reach the selector."),
    "duplicate": Reason("Near-duplicate", "duplicate", "It repeats another pair, its twin, which stands for it."),
    "caption_mismatch": Reason(
        "Caption does not fit", "caption_mismatch", "Its caption fits its image about as badly as a random one would."
    ),
    "test_copy": Reason("Copy of a test image", "test_copy", "Training on it would spoil the test, so nothing may."),
    "test_group": Reason("Of a test patient", "test_copy", "Its patient has test images, so nothing may train on it."),
    "held_out": Reason("Held out", "held_out", "It is set aside for testing."),
    "dropped_by_decision": Reason(
        "Dropped by decision", "dropped_by_decision", "A decision dropped it, or the pair that it repeats."
    ),
}
USED = Reason("Used", "target", "It is one of the examples that show the domain.")  # a pair of the target

# By the column's name, or else by its first word.
SCORES = {
    "score": "The selector's own score.",
    "clip": "The cosine of the image and its caption. Wrong captions score low, but so does an unfamiliar domain.",
    "alignment": "How much a training step on the pair would help the target.",
    "learnability": "High where the model does not yet match the image with its caption.",
    "relevance": "How like the target's average the image and the caption are.",
    "alignment_learnability": "Alignment times learnability.",
    "chips": "Alignment times learnability times relevance.",
    **dict.fromkeys(("dot", "tracin", "trak"), "An estimate of how much training on the pair would help the target."),
    "negclip": "How well the image and its caption match, beside how well each matches others.",
    "normsim": "How like the target's images the image is.",
    **dict.fromkeys(("kl", "klr"), "High where the caption or the image singles out few others."),
    **dict.fromkeys(("dc", "dw"), "How far the caption or the image lies from the average one."),
    "prompt": "The cosine of the image and select.prompt.",
}


def score_meaning(column: str) -> str:
    return SCORES.get(column) or SCORES.get(column.partition("_")[0], "")


def reason_named(name: str) -> Reason:
    """A name that is not in the table is a reader's own words for a pair that it skipped."""
    return REASONS.get(name) or Reason(f"Skipped: {name}", "skipped", "It could not be read, so nothing uses it.")

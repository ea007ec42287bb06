"""The model card that goes with an adapted model."""

from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from clipsieve.models.locate import public_name
from clipsieve.store.artifacts import Summary

OPEN_CLIP_USAGE = """\
import open_clip

model, preprocess = open_clip.create_model_from_pretrained("local-dir:THIS_FOLDER")
tokenizer = open_clip.get_tokenizer("local-dir:THIS_FOLDER")
"""

CARD = """\
---
library_name: open_clip
pipeline_tag: zero-shot-image-classification
tags: [clip, clipsieve]
---

# An adapted {base}

clipsieve continued the pre-training of this model on {pairs:,} image-text pairs. The licences of the base model and of
those pairs apply to it. It has not been validated for clinical or other high-stakes use.

The folder holds the weights, the tokenizer, the preprocessing and the activation:

```python
{usage}```

{table}
"""

TRADE_OFF = """
The last share was chosen on these validation scores: the mean reciprocal rank of each image's caption, in points.
`domain` is held-out pairs of the target or near it; `general` is unused pool pairs far from it.
`general_error` is the standard error of its change. `domain_loss` is the cross-entropy that the choice lowers.

{table}
"""


def write_card(out: Path, base: str, summary: Summary, trade_off: Sequence[dict[str, float]]) -> None:
    """`base` is a model's name."""
    phases = summary["phases"]
    columns = {learns.capitalize(): _facts(phase) for learns, phase in phases.items()}
    rows = [[fact, *(facts[fact] for facts in columns.values())] for fact in _facts(summary)]
    table = tabulate(rows, [f"`{summary['scope']}`, `{summary['objective']}`", *columns], "pipe", disable_numparse=True)
    text = CARD.format(base=public_name(base), usage=OPEN_CLIP_USAGE, pairs=summary["pairs"], table=table)
    if trade_off:
        text += TRADE_OFF.format(table=tabulate(trade_off, "keys", "pipe", floatfmt=".2f"))
    (out / "README.md").write_text(text, encoding="utf-8")


def copy_card(folder: Path, out: Path, library: str, usage: str) -> None:
    """A trained model's card with the code for another library. Any other model gets that code alone."""
    source = folder / "README.md"
    text = source.read_text(encoding="utf-8", errors="replace") if source.is_file() else ""
    if OPEN_CLIP_USAGE not in text:
        text = f"```python\n{OPEN_CLIP_USAGE}```\n"
    text = text.replace(OPEN_CLIP_USAGE, usage).replace("library_name: open_clip", f"library_name: {library}")
    (out / "README.md").write_text(text, encoding="utf-8")


def _facts(phase: Summary) -> dict[str, str]:
    return {
        "Pairs": ", ".join(f"{origin}: {count:,}" for origin, count in phase["sources"].items()),
        "Steps": f"{phase['steps']:,}, of up to {phase['batch_size']:,} pairs",
        "Peak learning rate": f"{phase['learning_rate']:g}",
        "Loss on the first batch": "{before:.3f} before, {after:.3f} after".format(**phase["loss"]),
        "Share of the adapted weights, beside the base's": f"{phase['mix']:g}",
    }

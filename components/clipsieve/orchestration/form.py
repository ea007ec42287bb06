"""The trigger form of Airflow and Kubeflow. What is typed into it becomes lines of KEY=TEXT."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.pipeline.config.load import flatten, parse_overrides, setting_fields, unknown_key

TEXT_TYPES = (str, str | None, Path, Path | None)


@dataclass(frozen=True)
class FormField:
    setting: str
    about: str


RUN_FORM = {
    "pool": FormField("pool.path", "The pairs to choose from: a folder, file, glob or URL, as the tasks see it."),
    "target": FormField("target.path", "A few hundred pairs of the domain that matters."),
    "model": FormField("model.name", "An open_clip model: hf-hub:REPO or local-dir:PATH."),
    "method": FormField("select.method", "The selector."),
    "fraction": FormField("select.fraction", "The share of the pool to keep, above 0 and at most 1."),
}
PROMOTE_FORM = {"name": FormField("publish.name", "The registered model in MLflow.")}
ABOUT_OVERRIDES = "Any other settings, one KEY=VALUE a line. `clipsieve settings` lists them."


def read_form(texts: Iterable[str], fixed: Collection[str] = ()) -> dict[str, object]:
    """Settings by dotted key. A text setting is taken as typed, and any other is YAML. An empty value sets nothing."""
    known = dict(setting_fields())
    values: dict[str, object] = {}
    for line in (line for text in texts for line in text.splitlines()):
        key, equals, typed = (part.strip() for part in line.partition("="))
        if typed and typed != "null" and key in known and known[key].annotation in TEXT_TYPES:
            values[key] = typed
        elif typed or (key and not (equals and key in known)):
            values |= flatten(parse_overrides([line]))
    for key in values:
        if key not in known:
            raise UserError(unknown_key(key, list(known)))
        if key in fixed:
            raise UserError(f"{key} is fixed by this deployment; leave it out of the form")
    return values

"""The trigger form of Airflow and Kubeflow. What is typed into it becomes lines of KEY=TEXT."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from clipsieve.errors import UserError, redact
from clipsieve.selection.selectors import SELECTORS
from clipsieve.settings.load import flatten, parse_overrides, setting_fields, unknown_key
from clipsieve.training.scopes import SCOPES

TEXT_TYPES = (str, str | None, Path, Path | None)


@dataclass(frozen=True)
class FormField:
    setting: str
    about: str
    examples: tuple[str, ...] = ()  # only a number has them
    choices: tuple[str, ...] = ()
    only_for: str | None = None  # a stage; a pipeline without it has no such field


BENCHMARK_FIELDS = {
    "own_benchmarks": FormField(
        "evaluate.path", "A benchmark of yours, or a folder of them. Copies of their test images stay out of training."
    ),
    "benchmarks": FormField(
        "evaluate.benchmarks",
        "Published ones that were fetched: medical, general, or names with commas between them. "
        "For promotion, these and your own must hold a benchmark of the domain and a general one.",
    ),
}
RUN_FORM = {
    "pool": FormField("pool.path", "The pairs to choose from: a folder, file, glob or URL, as the tasks see it."),
    "target": FormField("target.path", "A few hundred pairs of the domain that matters."),
    "model": FormField("model.name", "A CLIP or SigLIP model: a Hub repository or a folder."),
    **BENCHMARK_FIELDS,
    "method": FormField("select.method", "The selector.", choices=tuple(SELECTORS)),
    "fraction": FormField(
        "select.fraction",
        "The share of the pool to keep, such as 0.2 or 20%. "
        "Unless the settings say otherwise: at most 10%, stopping where the domain ends.",
        examples=("5%", "10%", "20%"),
    ),
    "decisions": FormField("select.decisions", "A table of pairs to keep, drop or caption anew, as a review saves it."),
    "extend": FormField("select.extend", "An earlier subset whose pairs stay: NAME@v1, or a subset.parquet."),
    "subset": FormField(
        "version.name", "A name under which DVC versions the subset, as NAME@v1 and so on. Without one, it does not."
    ),
    "scope": FormField(
        "train.scope",
        "What learns. The quickest is heads; auto goes on to the image tower's upper half.",
        choices=("auto", *SCOPES),
        only_for="train",
    ),
    "name": FormField("publish.name", "The registered model in MLflow.", only_for="publish"),
}
PROMOTE_FORM = {
    "name": RUN_FORM["name"],
    **{
        name: replace(field, about="For evaluating the champion: as in the run that made the version.")
        for name, field in BENCHMARK_FIELDS.items()
    },
}
ABOUT_VERSION = "A number. Empty: the candidate."
ABOUT_EVALUATE_CHAMPION = "Measure the champion again, on the benchmarks below, if it met others than the version did."
ABOUT_OVERRIDES = "Any other settings, one KEY=VALUE a line. `clipsieve settings --all` lists them."


def run_form(stages: Collection[str]) -> dict[str, FormField]:
    """The fields of a pipeline of these stages."""
    return {name: field for name, field in RUN_FORM.items() if field.only_for in (None, *stages)}


def prefilled(field: FormField, defaults: Mapping[str, object]) -> str:
    """What a field shows at first. A URL with a secret stays out of the form, whose values each run keeps."""
    value = defaults.get(field.setting) or ""
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text if redact(text) == text else ""


def field_lines(form: Mapping[str, FormField], typed: Mapping[str, object]) -> list[str]:
    return [f"{field.setting}={typed[name]}" for name, field in form.items() if typed.get(name) is not None]


def read_form(texts: Iterable[str], fixed: Collection[str] = ()) -> dict[str, object]:
    """Settings by dotted key. A text setting is taken as typed, and any other is YAML. An empty value sets nothing."""
    known = dict(setting_fields())
    values: dict[str, object] = {}
    for line in (line for text in texts for line in text.splitlines()):
        key, equals, typed = (part.strip() for part in line.partition("="))
        if typed and typed != "null" and key in known and known[key].annotation in TEXT_TYPES:
            values[key] = typed
        elif typed and typed != "null" and key == "select.fraction":
            values[key] = _read_fraction(typed)
        elif typed and typed != "null" and key == "evaluate.benchmarks" and typed[0] not in "[\"'":
            values[key] = re.findall(r"[^\s,;]+", typed)
        elif typed or (key and not (equals and key in known)):
            values |= flatten(parse_overrides([line]))
    for key in values:
        if key not in known:
            raise UserError(unknown_key(key, list(known)))
        if key in fixed:
            raise UserError(f"{key} is fixed by this deployment; leave it out of the form")
    if "tracking.uri" in values:  # the deployment's links lead to the deployment's MLflow
        values.setdefault("tracking.ui_url", None)
    return values


def _read_fraction(typed: str) -> float:
    """0.25, .25, 0,25 or 25%. In 1,000 the comma may mark thousands, so that is refused."""
    number = re.fullmatch(r"(\d*\.?\d+(?:[eE]-\d{1,2})?|0?,\d+|\d+,\d+(?=\s*%))\s*(%?)", typed)
    fraction = Decimal(number[1].replace(",", ".")) / (100 if number[2] else 1) if number else 0
    if not 0 < fraction <= 1:
        raise UserError(f"select.fraction is {typed!r}; give a share above 0 and at most 1, such as 0.1 or 10%")
    return float(fraction)


def read_version(typed: object) -> str:
    """The argument of `clipsieve promote --version`."""
    text = "" if typed is None else str(typed).strip()
    if text in ("", "candidate"):
        return "candidate"
    if number := re.fullmatch(r"[vV]?0*([1-9][0-9]*)", text):
        return number[1]
    raise UserError(f"version is {text!r}; give a whole number from 1, or leave it empty for the candidate")

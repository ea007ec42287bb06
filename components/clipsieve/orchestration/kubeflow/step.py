"""A step that reads a form or hands on results: `python -m clipsieve.orchestration.kubeflow.step COMMAND ARGUMENT...`

The arguments end with `--fields`, and then pairs: `NAME TEXT` for an input, `output:NAME FILE` for an output.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from clipsieve.errors import REFUSED, UserError, redact, suggestion
from clipsieve.orchestration.deployment import set_arguments
from clipsieve.orchestration.form import PROMOTE_FORM, RUN_FORM, FormField, field_lines, read_form, read_version

FIELDS, OUTPUT = "--fields", "output:"
DECISIONS = {"check": ["--check"], "approve": [], "reject": ["--reject"]}

Texts = dict[str, str]


def plan(arguments: list[str], given: Texts) -> Texts:
    planned = clipsieve("plan", *arguments, *(f"--form={line}" for line in _form_lines(RUN_FORM, given)))
    if planned["mlflow_url"]:
        print("This run in MLflow:", planned["mlflow_url"])
    params = planned["params"] or "none"  # if there is nothing to do
    outputs = {
        "params": params,
        "pool_state": "unchanged" if planned["unchanged"] else "changed",
        "meeting": str(Path(params).with_name(f"{uuid4().hex}.leader")),
    }
    outputs |= {f"{stage}_state": state for stage, state in planned["states"].items()}
    for stage, count in planned["parts"].items():
        outputs |= {f"{stage}_count": str(count), f"{stage}_parts": json.dumps([str(part) for part in range(count)])}
    return outputs


def summary(arguments: list[str], given: Texts) -> Texts:
    outcome = clipsieve("summary", *arguments, "-p", given["params"])
    return {"version": str(outcome["version"] or "none"), "summary": "\n".join(outcome["lines"])}


def promote(arguments: list[str], given: Texts) -> Texts:
    """With the form's settings, or with those of the run that has just registered the version."""
    fixed = {word: word.removeprefix("--fixed=") for word in arguments if word.startswith("--fixed=")}
    settings = [word for word in arguments if word not in fixed]
    settings += set_arguments(read_form(_form_lines(PROMOTE_FORM, given), fixed.values()))
    if "params" in given:
        settings += ["-p", given["params"]]
    options = _decision_options(given)
    decision = clipsieve("promote", "--json", *settings, *options)
    limits = "\n  ".join(["The limits in force:", *decision["limits"]]) if decision["benchmarks"] else None
    print(*filter(None, [decision["summary"], limits, decision["url"]]), sep="\n")
    if not (decision["passed"] or "--reject" in options):
        if "--evaluate-champion" in decision["summary"]:
            print("To evaluate the champion, start clipsieve-promote with evaluate_champion true and the benchmarks.")
        raise SystemExit(REFUSED)
    if "--check" in options and decision["version"] != decision["champion"]:
        print(
            f"To answer, start clipsieve-promote with the name {decision['name']}, the version {decision['version']}, "
            "a reviewer, and the decision approve or reject."
        )
    return {}


def _decision_options(given: Texts) -> list[str]:
    decision, version = _choice(given, "decision", list(DECISIONS)), read_version(given["version"])
    options = [f"--version={version}", *DECISIONS[decision]]
    if _choice(given, "evaluate_champion", ["false", "true"]) == "true":
        options.append("--evaluate-champion")
    if decision == "check":
        return options
    if version == "candidate":  # which may be another by now than the one that was looked at
        raise UserError(f"to {decision} a version, give its number; a run with the decision check shows it")
    if not given["reviewer"].strip():
        raise UserError(f"to {decision} a version, give your name as reviewer")
    return [*options, f"--reviewer={given['reviewer']}", f"--reason={given['reason']}"]


def _choice(given: Texts, name: str, choices: list[str]) -> str:
    """The first, if nothing was typed."""
    typed = given.get(name, "").strip().lower() or choices[0]
    if typed not in choices:
        raise UserError(f"{name} is {given[name]!r}; {suggestion(typed, choices)}")
    return typed


def _form_lines(form: Mapping[str, FormField], given: Texts) -> list[str]:
    """Kubeflow's box for a text holds one line, so several overrides can also come as a list."""
    overrides = given.get("overrides", "").strip()
    try:
        lines = json.loads(overrides) if overrides.startswith("[") else [overrides]
    except ValueError as error:
        raise UserError(f'overrides is no list like ["KEY=VALUE", "KEY=VALUE"]: {error}') from None
    return [*field_lines(form, given), *map(str, lines)]


def clipsieve(*arguments: str) -> Any:
    """The JSON that a command prints. Its log is this step's."""
    done = subprocess.run([sys.executable, "-P", "-m", "clipsieve", *arguments], stdout=subprocess.PIPE)
    if done.returncode not in (0, REFUSED):
        raise SystemExit(done.returncode)
    return json.loads(done.stdout)


STEPS: dict[str, Callable[[list[str], Texts], Texts]] = {"plan": plan, "summary": summary, "promote": promote}


def main(command: str, *words: str) -> int:
    end = words.index(FIELDS)  # not argparse, which would take a typed `--` or `-20%` for its own
    fields = dict(zip(words[end + 1 :: 2], words[end + 2 :: 2], strict=True))
    files = {name.removeprefix(OUTPUT): Path(file) for name, file in fields.items() if name.startswith(OUTPUT)}
    try:
        outputs = STEPS[command](list(words[:end]), fields)
        if unknown := files.keys() - outputs.keys():
            raise UserError(f"there is no output {min(unknown)}; compile with the version that the image has")
    except UserError as error:
        print("clipsieve:", redact(str(error)), file=sys.stderr)
        return 2
    for name, file in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(outputs[name], encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

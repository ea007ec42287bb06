"""Check the settings and say which stages have work to do. This is an orchestrator's first task."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from clipsieve.commands import add_settings_arguments
from clipsieve.errors import UserError
from clipsieve.stages.graph import STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="plan these and what they need (default: all)")
    add_settings_arguments(parser)
    parser.add_argument(
        "--form", action="append", default=[], metavar="LINES", help="settings as a trigger form has them: KEY=TEXT"
    )
    parser.add_argument("--fixed", action="append", default=[], metavar="KEY", help="a key that --form may not set")
    parser.add_argument("--parts", type=int, default=1, metavar="N", help="the most parts of one stage")
    parser.add_argument(
        "--refresh", action="store_true", help="extend the last subset if the pool has changed, or else plan nothing"
    )
    parser.add_argument(
        "--output", action="append", default=[], nargs=2, metavar=("NAME", "FILE"), help="write a Kubeflow output"
    )
    parser.add_argument(
        "--fields", default=[], nargs=argparse.REMAINDER, help="last of all, a Kubeflow run's form: NAME TEXT NAME TEXT"
    )


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.orchestration.form import RUN_FORM, field_lines, read_form
    from clipsieve.orchestration.plan import idle_plan, make_plan
    from clipsieve.orchestration.refresh import refreshed
    from clipsieve.settings.load import load_settings, parse_overrides
    from clipsieve.stages.job import Job

    names, texts = arguments.fields[::2], arguments.fields[1::2]
    if len(names) != len(texts) or not set(names) <= {*RUN_FORM, "overrides"}:
        raise UserError(f"--fields takes pairs of a name and a text; the names are {', '.join(RUN_FORM)} and overrides")
    typed = dict(zip(names, texts, strict=True))
    lines = [*field_lines(RUN_FORM, typed), typed.get("overrides", ""), *arguments.form]
    overrides = parse_overrides(arguments.set) | read_form(lines, arguments.fixed)
    job = Job(load_settings(arguments.params, overrides))
    with redirect_stdout(sys.stderr):
        due = refreshed(job) if arguments.refresh else job
        plan = make_plan(due, arguments.stages or STAGES, arguments.parts) if due else idle_plan()

    outputs = {"params": plan["params"], **plan["states"]}
    for stage, count in plan["parts"].items():
        outputs |= {f"{stage}_count": str(count), f"{stage}_parts": json.dumps([str(part) for part in range(count)])}
    for name, file in arguments.output:
        if name not in outputs:
            raise UserError(f"there is no output {name}; compile the pipeline with the version that the image has")
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(outputs[name], encoding="utf-8")
    print(json.dumps(plan))

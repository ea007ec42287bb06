"""Start Airflow and MLflow on this machine, with the DAGs loaded. Ctrl-C stops them."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--demo", action="store_true", help="fill in the form with the demo's pool")
    parser.add_argument(
        "--schedule", metavar="CRON", help="when to look for a changed pool, and train on it: @daily, or '0 2 * * 1'"
    )
    parser.add_argument("--airflow-port", type=int, default=8080, metavar="PORT", help="default: 8080")
    parser.add_argument("--mlflow-port", type=int, default=5000, metavar="PORT", help="default: 5000")


def main(arguments: argparse.Namespace) -> None:
    if not find_spec("airflow"):
        raise UserError("`clipsieve up` needs Airflow; install the `airflow` extra")

    from croniter import croniter

    from clipsieve.orchestration.deployment import Deployment
    from clipsieve.orchestration.up import require_free_ports, serve
    from clipsieve.settings.load import flatten, parse_overrides

    settings, defaults = read_settings(arguments), parse_overrides(arguments.set)
    if (schedule := arguments.schedule) is not None and not croniter.is_valid(schedule):
        raise UserError(f"--schedule is {schedule!r}; give @hourly, @daily, @weekly, or five fields like '0 2 * * 1'")
    require_free_ports({"--airflow-port": arguments.airflow_port, "--mlflow-port": arguments.mlflow_port})
    demo: dict[str, object] = {}
    if arguments.demo:
        from clipsieve.studies.demo import prepare

        # The user's MLflow, but a name of its own, so that the demo never becomes the candidate of a real model.
        tracking = settings.model_dump(mode="json", include={"tracking"}, exclude_unset=True)
        demo = prepare(settings.workdir) | flatten(tracking) | {"publish.name": "demo"}
    params = arguments.params and Path(arguments.params).resolve()
    deployment = Deployment(directory=Path.cwd(), params=params, defaults=defaults, demo=demo, schedule=schedule)
    serve(settings, deployment, arguments.airflow_port, arguments.mlflow_port)

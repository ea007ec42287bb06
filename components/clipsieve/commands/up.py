"""Start Airflow and MLflow on this machine, with the DAGs loaded. Ctrl-C stops them."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--airflow-port", type=int, default=8080, metavar="PORT", help="default: 8080")
    parser.add_argument("--mlflow-port", type=int, default=5000, metavar="PORT", help="default: 5000")


def main(arguments: argparse.Namespace) -> None:
    if not find_spec("airflow"):
        raise UserError("`clipsieve up` needs Airflow; install the `airflow` extra")

    from clipsieve.orchestration.deployment import Deployment
    from clipsieve.orchestration.up import require_free_ports, serve
    from clipsieve.pipeline.config.load import parse_overrides

    settings, defaults = read_settings(arguments), parse_overrides(arguments.set)
    require_free_ports({"--airflow-port": arguments.airflow_port, "--mlflow-port": arguments.mlflow_port})
    if settings.pool.path is None and find_spec("elpv_dataset"):
        from clipsieve.demo import prepare

        defaults = prepare(settings.workdir) | defaults
    params = arguments.params and Path(arguments.params).resolve()
    deployment = Deployment(directory=Path.cwd(), params=params, defaults=defaults)
    serve(settings, deployment, arguments.airflow_port, arguments.mlflow_port)

"""Compile a pipeline for Kubeflow Pipelines."""

import argparse
from importlib.util import find_spec

from clipsieve.errors import UserError
from clipsieve.orchestration.deployment import PIPELINES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("deployment", help="the file that names the image, the volume and each task's resources")
    parser.add_argument(
        "--pipeline", choices=(*PIPELINES, "promote", "refresh"), default="adapt", help="default: adapt"
    )
    parser.add_argument(
        "--no-retry-policy", action="store_true", help="for a backend before 2.18: it decides which failures to retry"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="default: clipsieve_PIPELINE.yaml")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.orchestration.deployment import load_deployment

    deployment = load_deployment(arguments.deployment)
    output = arguments.output or f"clipsieve_{arguments.pipeline}.yaml"
    if not output.endswith(".yaml"):
        raise UserError(f"the output is {output}; give it a name that ends in .yaml")
    if not deployment.pods.volumes:
        raise UserError(f"{arguments.deployment} has no pods.volumes; the stages share their work through a volume")
    if deployment.approvers and arguments.pipeline == "promote":
        raise UserError(
            f"{arguments.deployment} names approvers, but a Kubeflow pipeline cannot tell who started it; "
            "approve in Airflow, or remove them"
        )
    if not find_spec("kfp"):
        raise UserError("compiling needs kfp; install the `kfp` extra, in an environment without Airflow")

    from kfp.compiler import Compiler

    from clipsieve.orchestration.kubeflow.pipelines import build_pipeline, drop_retry_policies

    pipeline = build_pipeline(arguments.pipeline, deployment)
    if arguments.no_retry_policy:
        drop_retry_policies(pipeline)
    Compiler().compile(pipeline, output)
    print(output)

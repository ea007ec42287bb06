"""The pipelines that people trigger, where their tasks run and what they ask for. None of it is part of a key."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from clipsieve.errors import UserError, suggestion
from clipsieve.settings.load import flatten, read_params
from clipsieve.settings.section import Section
from clipsieve.stages.graph import STAGES

ENVIRONMENT_VARIABLE = "CLIPSIEVE_DEPLOYMENT"
GPU_RESOURCE = "nvidia.com/gpu"
TASKS = ("plan", *STAGES, "promote")
USER_ID = 1000  # of the component image

_QUANTITY = r"^\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?$"


class Toleration(Section):
    key: str | None = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class SecretKey(Section):
    name: str
    key: str


class Needs(Section):
    """What one task asks for. As it stands, a light one."""

    gpus: int = Field(default=0, ge=0)
    cpu: str = Field(default="1", pattern=_QUANTITY)
    memory: str = Field(default="8Gi", pattern=_QUANTITY)
    tolerations: tuple[Toleration, ...] = ()
    node_selector: dict[str, str] = Field(default_factory=dict)
    secrets: dict[str, SecretKey] = Field(default_factory=dict)  # by the name of an environment variable
    retries: int = Field(default=2, ge=0)
    timeout_minutes: int = Field(default=240, ge=1)


# For each GPU of a stage that decodes images. Many nodes have 12 for each, and keep some for themselves.
DECODING_CPUS, DECODING_STAGES = 10, ("embed", "train", "evaluate")
GPU_NEEDS = Needs(
    gpus=1,
    cpu="8",
    memory="32Gi",
    tolerations=(Toleration(key=GPU_RESOURCE, operator="Exists", effect="NoSchedule"),),
    timeout_minutes=2880,
)


class Pods(Section):
    """What every pod has in common."""

    image: str = "clipsieve:0.1.0"
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    namespace: str | None = None
    service_account: str | None = None
    host_network: bool = False
    volumes: dict[str, str] = Field(default_factory=dict)  # where each persistent volume claim is mounted
    env: dict[str, str] = Field(default_factory=dict)
    secrets: dict[str, SecretKey] = Field(default_factory=dict)

    def environment(self, needs: Needs) -> dict[str, str]:
        """A stage that is told of its GPUs can fail at once if it sees none."""
        return ({"CLIPSIEVE_GPUS": str(needs.gpus)} if needs.gpus else {}) | self.env


class Deployment(Section):
    format: Literal[1] = 1
    runner: Literal["kubernetes", "local"] = "local"
    directory: Path | None = None
    params: Path | None = None
    defaults: dict[str, Any] = Field(default_factory=dict)
    fixed: dict[str, Any] = Field(default_factory=dict)
    demo: dict[str, Any] = Field(default_factory=dict)  # its settings by dotted key, from `clipsieve up --demo`
    stop_file: Path | None = None  # `clipsieve up` makes it when it stops, and local tasks then step back
    parts: int = Field(default=1, ge=1, le=1024)
    train_nodes: int = Field(default=1, ge=1)
    retry_delay_seconds: int = Field(default=30, ge=0)
    approvers: tuple[str, ...] = ()  # user ids; with none, anyone may approve, and the form may leave approval out
    schedule: str | None = None  # when Airflow looks for a changed pool, as a cron expression
    pods: Pods = Pods()
    light: Needs = Needs()
    gpu: Needs = Needs()
    tasks: dict[str, Needs] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name in self.tasks:
            if name not in TASKS:
                raise ValueError(f"there is no task {name}; {suggestion(name, TASKS)}")
        if self.runner == "local" and self.train_nodes > 1:
            raise ValueError("train_nodes above 1 needs `runner: kubernetes`")
        return self

    def needs(self, task: str) -> Needs:
        """What was set for the task itself, over what was set for its kind."""
        layers = (GPU_NEEDS, self.gpu) if task in STAGES and STAGES[task].gpu else (self.light,)
        given = (*layers, self.tasks.get(task, Needs()))
        needs = Needs(**{name: getattr(layer, name) for layer in given for name in layer.model_fields_set})
        cpu_was_chosen = any("cpu" in layer.model_fields_set for layer in given if layer is not GPU_NEEDS)
        if task in DECODING_STAGES and needs.gpus and not cpu_was_chosen:
            return needs.model_copy(update={"cpu": str(DECODING_CPUS * needs.gpus)})
        return needs

    def fixing(self, settings: Mapping[str, object]) -> Self:
        return self.model_copy(update={"fixed": flatten(self.fixed) | dict(settings)})

    def settings_arguments(self) -> list[str]:
        """The deployment's own settings, as the arguments of a command."""
        params = [f"--params={self.params}"] if self.params else []
        return params + set_arguments(flatten(self.defaults) | flatten(self.fixed))

    def fixed_arguments(self) -> list[str]:
        return [f"--fixed={key}" for key in flatten(self.fixed)]

    def plan_command(self, stages: list[str]) -> list[str]:
        return ["plan", *stages, *self.settings_arguments(), *self.fixed_arguments(), f"--parts={self.parts}"]


def literal(text: str) -> str:
    """Kubernetes turns $(NAME) into the variable's value, which can be a secret, and $$ into $."""
    return text.replace("$", "$$")


def set_arguments(values: Mapping[str, object]) -> list[str]:
    return [f"--set={key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in values.items()]


def load_deployment(path: str | Path | None = None) -> Deployment:
    """Read `path`, or else the file that CLIPSIEVE_DEPLOYMENT names. With neither, tasks are local processes."""
    path = path or os.environ.get(ENVIRONMENT_VARIABLE)
    values = read_params(Path(path)) if path else {}
    if path and not values:  # a failed export must not move the stages into Airflow's workers
        raise UserError(f"{path} is empty; it needs at least `runner: kubernetes` or `runner: local`")
    try:
        return Deployment.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        problem = "there is no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise UserError(f"{path}: {key + ': ' if key else ''}{problem.removeprefix('Value error, ')}") from None


@dataclass(frozen=True)
class Pipeline:
    about: str
    stages: list[str]
    fixed: dict[str, object] = field(default_factory=dict)


def _without(left_out: str) -> list[str]:
    """The stages that can run without that one."""
    kept: list[str] = []
    for name, stage in STAGES.items():
        if name != left_out and set(stage.needs) <= set(kept):
            kept.append(name)
    return kept


PIPELINES = {
    "curate": Pipeline(
        "Choose the subset, version it and report on it", [*_without("train"), "report"], {"report.results": False}
    ),
    "adapt": Pipeline("Choose the subset, train on it, evaluate and register the model", list(STAGES)),
}

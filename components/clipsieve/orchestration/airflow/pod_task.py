"""A task as a Kubernetes pod."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException
from airflow.sdk.log import mask_secret

from clipsieve.errors import REFUSED, redact
from clipsieve.orchestration.airflow.task import Task
from clipsieve.orchestration.deployment import GPU_RESOURCE, USER_ID, Deployment, Needs, literal

# Kubernetes keeps that file in the pod's status, so a result needs no sidecar. The shell only passes the arguments on.
PYTHON_WITH_RESULT = ("sh", "-c", 'exec python -P "$@" > /dev/termination-log', "python")
SECONDS_TO_CHECKPOINT = 120
SECONDS_TO_PULL = 1800


class PodTask(Task, KubernetesPodOperator):
    template_fields = ()

    def __init__(self, *, deployment: Deployment, needs: Needs, **options: Any) -> None:
        super().__init__(deployment=deployment, needs=needs, **options)
        self.do_xcom_push = True
        self.namespace = deployment.pods.namespace
        self.pod_template_dict = pod_template(deployment, needs)
        self.automount_service_account_token = False
        self.termination_message_policy = "FallbackToLogsOnError"
        self.termination_grace_period = SECONDS_TO_CHECKPOINT
        self.schedule_timeout_seconds = needs.timeout_minutes * 60  # waiting for a free GPU is no fault
        self.startup_timeout_seconds = SECONDS_TO_PULL
        self.startup_check_interval_seconds = 1
        self.log_pod_spec_on_failure = False
        self.log_formatter = self._read_log_line
        self.logged_result: str | None = None

    def run_python(self, context: Context, arguments: Sequence[str]) -> tuple[int, str]:
        # A pod's status keeps 4 kB. Only a stage's result is sure to fit, so the others come through the log.
        through_log = "stage" not in arguments
        self.cmds = ["python", "-P"] if through_log else list(PYTHON_WITH_RESULT)
        self.arguments = [literal(argument) for argument in arguments]
        for text in (*self.arguments, *map(literal, self.deployment.pods.env.values())):
            if redact(text) != text:  # when Kubernetes refuses a pod, as over a quota, Airflow logs all of it as JSON
                mask_secret([text, json.dumps(text)])
        self.do_xcom_push = False  # while the pod runs, since it would get a sidecar
        try:
            KubernetesPodOperator.execute(self, context)
        except AirflowException:
            if not self._exit():
                raise
        self.do_xcom_push = True
        if not (ended := self._exit()):
            raise AirflowException("the pod went away before it finished")
        status, output = ended
        if through_log and status in (0, REFUSED):
            if self.logged_result is None:
                raise AirflowException("the pod's log broke off before its result")
            return status, self.logged_result
        return status, output

    def _read_log_line(self, _container: str, line: str) -> str:
        if line.startswith('{"'):
            self.logged_result = line
        return redact(line)

    def _exit(self) -> tuple[int, str] | None:
        pod: Any = self.remote_pod
        with suppress(AttributeError, TypeError):  # any of these is unset if the container never ended
            ended = pod.status.container_statuses[0].state.terminated
            if ended.reason == "OOMKilled":
                return ended.exit_code, f"out of memory; give the task more than {self.needs.memory}"
            return ended.exit_code, ended.message or ""
        return None


def pod_template(deployment: Deployment, needs: Needs) -> dict[str, Any]:
    pods = deployment.pods
    limits = {"memory": needs.memory} | ({GPU_RESOURCE: str(needs.gpus)} if needs.gpus else {})
    claims = {f"volume-{number}": claim for number, claim in enumerate(pods.volumes)}
    secrets = pods.secrets | needs.secrets
    container = {
        "name": KubernetesPodOperator.BASE_CONTAINER_NAME,
        "image": pods.image,
        "imagePullPolicy": pods.pull_policy,
        "workingDir": deployment.directory and str(deployment.directory),
        "resources": {"requests": limits | {"cpu": needs.cpu}, "limits": limits},
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            *({"name": name, "value": literal(value)} for name, value in pods.environment(needs).items()),
            *({"name": name, "valueFrom": {"secretKeyRef": key.model_dump()}} for name, key in secrets.items()),
        ],
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},  # NCCL needs more than the default 64 MB
            *({"name": name, "mountPath": pods.volumes[claim]} for name, claim in claims.items()),
        ],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *({"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, claim in claims.items()),
        ],
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in needs.tolerations],
        "nodeSelector": needs.node_selector,
        "imagePullSecrets": [{"name": name} for name in pods.pull_secrets],
        "serviceAccountName": pods.service_account,
        "hostNetwork": pods.host_network,
        "securityContext": {"runAsNonRoot": True, "runAsUser": USER_ID, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"labels": {"app": "clipsieve-task"}}, "spec": spec}

"""Real servers on loopback, which end with their block."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import requests

SECONDS_TO_START = 300


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def use_s3(patch, port):
    """Point every client at the S3 on this port, and at no login or setting of this machine."""
    for name in [key for key in os.environ if key.startswith("AWS_") and key != "AWS_EC2_METADATA_DISABLED"]:
        patch.delenv(name)
    login = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    places = {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in (login | places | {"ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
        patch.setenv(f"AWS_{name}", value)


@contextmanager
def server(name, command, folder, ready, variables=None):
    """`ready` raises until the server answers."""
    log, deadline = folder / f"{name}.log", time.monotonic() + SECONDS_TO_START
    options = {"cwd": folder, "env": os.environ | (variables or {}), "process_group": 0}
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, **options) as process:
        try:
            while True:
                with suppress(Exception):
                    ready()
                    break
                assert process.poll() is None and time.monotonic() < deadline, f"{name} did not start; see {log}"
                time.sleep(0.5)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@contextmanager
def mlflow_server(folder, *options, **variables):
    [port] = free_ports(1)
    uri = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    command += ["--host=127.0.0.1", f"--port={port}", *options]
    variables["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    with server("mlflow", command, folder, lambda: requests.get(f"{uri}/health", timeout=5), variables):
        yield uri

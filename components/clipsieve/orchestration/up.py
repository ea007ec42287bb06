"""Airflow and MLflow as local processes, on loopback only."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import requests
from filelock import FileLock, Timeout

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.orchestration.deployment import ENVIRONMENT_VARIABLE, PIPELINES, Deployment
from clipsieve.progress import log
from clipsieve.registry.connection import experiment_id, has_server, mlflow_client, sqlite_file, tracking_uri
from clipsieve.registry.links import experiment_url, server_variable
from clipsieve.settings import Settings
from clipsieve.store.artifacts import write_whole

HOST, USER = "127.0.0.1", "admin"
SECONDS_TO_START, SECONDS_TO_STOP = 600, 10
SECONDS_FOR_TASKS = 60  # the scheduler waits for them, and they give a stage 30
LOCK_FILE = "up.lock"  # it stays, and marks the folder as ours
STOP_FILE = "stopping"
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP  # a closed terminal must not leave the servers behind
DAG_FILE = """from clipsieve.orchestration.airflow.dags import build_dags

globals().update({dag.dag_id: dag for dag in build_dags()})
"""


class Processes:
    """Servers that stand and fall together."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.running: dict[str, subprocess.Popen] = {}

    def start(self, name: str, arguments: list[str], environment: Mapping[str, str]) -> None:
        with (self.logs / f"{name}.log").open("w") as file:
            self.running[name] = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=self.logs,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C reaches only us, and we stop them
            )

    def watch(self, until: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not until():
            for name, process in self.running.items():
                if process.poll() is not None:
                    raise ServiceError(f"{name} stopped; see {self.logs / name}.log")
            if time.monotonic() > deadline:
                raise ServiceError(f"the servers did not start within {seconds} s; see {self.logs}")
            time.sleep(1)

    def stop(self) -> None:
        """The scheduler stops first, so that interrupted tasks can still tell the API server."""
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a task that is cut off before it has told would lose a retry
        everyone = psutil.Process().children(recursive=True)  # Airflow's workers have process groups of their own
        try:
            (self.logs / STOP_FILE).touch()  # running tasks see it, and end their stages
            if scheduler := self.running.pop("scheduler", None):
                _end([scheduler], SECONDS_FOR_TASKS)
            _end(list(self.running.values()), SECONDS_TO_STOP)
        finally:
            for process in everyone + psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def _end(servers: list[subprocess.Popen], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for server in servers:
        server.terminate()
    for server in servers:
        with suppress(subprocess.TimeoutExpired):
            server.wait(deadline - time.monotonic())


def require_free_ports(ports: Mapping[str, int]) -> None:
    if len(set(ports.values())) < len(ports):
        raise UserError(f"{' and '.join(ports)} are the same; give each its own port")
    for option, port in ports.items():
        if not 0 < port < 2**16:
            raise UserError(f"{option} is {port}; it should be from 1 to 65535")
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            raise UserError(f"port {port} cannot be used ({os.strerror(error.errno or 0)}); change {option}") from None


def airflow_home(workdir: Path) -> Path:
    """A folder that we made. The workdir can be any folder, and we would migrate and overwrite an Airflow in it."""
    homes = workdir / "airflow", workdir / "clipsieve-airflow"
    for home in homes:
        if (home / LOCK_FILE).is_file():
            return home
    users_own = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser().resolve()  # even if not made yet
    for home in homes:
        if not os.path.lexists(home) and home != users_own:
            home.mkdir(mode=0o700, parents=True)
            (home / LOCK_FILE).touch()
            return home
    raise UserError(f"{homes[0]} and {homes[1]} are not clipsieve's; use another workdir")


def serve(settings: Settings, deployment: Deployment, airflow_port: int, mlflow_port: int) -> None:
    workdir = settings.workdir.expanduser().resolve()
    home = airflow_home(workdir)
    processes = Processes(home)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with FileLock(home / LOCK_FILE, timeout=0):
            try:
                _serve(processes, settings, deployment, airflow_port, mlflow_port)
            except KeyboardInterrupt:
                log.info("stopping; a running stage saves its work, and goes on at the next start")
            finally:
                processes.stop()
    except Timeout:
        raise UserError(f"`clipsieve up` is already running on {workdir}; stop it, or use another workdir") from None


def _serve(processes: Processes, settings: Settings, deployment: Deployment, port: int, mlflow_port: int) -> None:
    home, airflow_url, mlflow_url = processes.logs, f"http://{HOST}:{port}", tracking_uri(settings)
    log.info("starting Airflow and MLflow; their logs are in %s", home)
    if own_mlflow := not has_server(settings):
        mlflow_url = f"http://{HOST}:{mlflow_port}"
        experiment = _start_mlflow(processes, settings, mlflow_port)
        os.environ[server_variable(settings)] = mlflow_url
    deployment = deployment.fixing({"workdir": str(home.parent)}).model_copy(update={"stop_file": home / STOP_FILE})
    (home / STOP_FILE).unlink(missing_ok=True)
    write_whole(home / "deployment.yaml", deployment.model_dump_json(exclude_unset=True))
    write_whole(home / "dags" / "clipsieve_dags.py", DAG_FILE)

    environment, password = _airflow_environment(home, port)
    processes.start("migrate", ["airflow", "db", "migrate"], environment)
    if processes.running["migrate"].wait():
        raise ServiceError(f"migrate failed; see {home / 'migrate.log'}")
    del processes.running["migrate"]
    started = time.time()
    processes.start("api-server", ["airflow", "api-server"], environment)
    processes.start("dag-processor", ["airflow", "dag-processor"], environment)
    # No task defers, but the dashboard is red without it. Either would serve logs on every interface.
    processes.start("triggerer", ["airflow", "triggerer", "--skip-serve-logs"], environment)
    dags = [*PIPELINES, "promote", *["refresh"] * bool(deployment.schedule)]
    processes.watch(lambda: _has_dags(airflow_url, password, dags, started), SECONDS_TO_START)
    # Only now: it resumes stopped tasks at once, and they would fail without the API server.
    processes.start("scheduler", ["airflow", "scheduler", "--skip-serve-logs"], environment)
    processes.watch(lambda: _is_healthy(airflow_url), SECONDS_TO_START)
    if own_mlflow:
        processes.watch(lambda: _request("GET", f"{mlflow_url}/health") is not None, SECONDS_TO_START)
        mlflow_url = experiment_url(settings, experiment) or mlflow_url

    pool = deployment.demo.get("pool.path") or settings.pool.path
    print(f"Airflow  {airflow_url}  user {USER}  password {password}")
    print(f"MLflow   {redact(mlflow_url)}")
    print(f"Pool     {redact(str(pool)) if pool else 'none: name one in the form, or start with --demo'}")
    if deployment.demo:
        name = deployment.demo["publish.name"]
        print(f"Demo     registers the model `{name}`; another pool gets none of its settings")
    if deployment.schedule:
        print(f"Schedule clipsieve_refresh looks for a changed pool at {deployment.schedule} (UTC)")
    print(f"Trigger  {airflow_url}/dags/clipsieve_adapt\nCtrl-C stops both.", flush=True)
    processes.watch(lambda: False)


def _start_mlflow(processes: Processes, settings: Settings, port: int) -> str:
    """Returns the experiment's id. It shows the database that tasks and `clipsieve run` write to directly."""
    with mlflow_client(settings) as client:
        experiment = experiment_id(client, settings)
    uri = f"sqlite:///{file.resolve()}" if (file := sqlite_file(settings)) else tracking_uri(settings)
    variables = os.environ | {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    processes.start("mlflow", ["mlflow", "server", f"--host={HOST}", f"--port={port}", "--workers=1"], variables)
    return experiment


def _airflow_environment(home: Path, port: int) -> tuple[dict[str, str], str]:
    """The settings of this Airflow alone, whatever another on this machine has set, and the user's password."""
    passwords, url = home / "passwords.json", f"http://{HOST}:{port}"
    if not passwords.exists():
        write_whole(passwords, json.dumps({USER: secrets.token_urlsafe(12)}))
    options = {
        "API__HOST": HOST,
        "API__PORT": str(port),
        "API__BASE_URL": url,
        "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "CORE__LOAD_EXAMPLES": "False",
        "CORE__PARALLELISM": "4",
        "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
        "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",  # the DAGs cannot change while we run
        # The API server builds the tasks' routes on their first call. On a busy machine the usual 5 s cost a retry.
        "WORKERS__EXECUTION_API_TIMEOUT": "120",
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    environment |= {f"AIRFLOW__{name}": value for name, value in options.items()}
    environment |= {"AIRFLOW_HOME": str(home), ENVIRONMENT_VARIABLE: str(home / "deployment.yaml")}
    return environment, json.loads(passwords.read_bytes())[USER]


def _has_dags(url: str, password: str, names: list[str], since: float) -> bool:
    """Whether all the DAGs were parsed anew, so that their forms show today's settings."""
    login = _request("POST", f"{url}/auth/token", json={"username": USER, "password": password})
    if login is None:
        return False
    answer = _request("GET", f"{url}/api/v2/dags", headers={"Authorization": f"Bearer {login.json()['access_token']}"})
    parsed = {dag["dag_id"]: dag["last_parsed_time"] for dag in answer.json()["dags"]} if answer else {}
    times = [parsed.get(f"clipsieve_{name}") for name in names]
    return all(when and datetime.fromisoformat(when).timestamp() > since for when in times)


def _is_healthy(url: str) -> bool:
    """As the dashboard shows it."""
    answer = _request("GET", f"{url}/api/v2/monitor/health")
    return answer is not None and all(part["status"] == "healthy" for part in answer.json().values())


def _request(method: str, url: str, **options: Any) -> requests.Response | None:
    with requests.Session() as session, suppress(requests.RequestException):
        session.trust_env = False  # no proxy stands between us and loopback
        return session.request(method, url, timeout=10, **options) or None
    return None

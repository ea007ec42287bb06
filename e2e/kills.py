"""Kills every stage at random moments, then a real MLflow server in mid-run, and compares each end with a clean run.

    python e2e/kills.py FOLDER [--rounds N] [--outages N] [--seed N]

The model and the pool are tiny, and stages are forked with their libraries loaded, so the kills land in the work and
not in the imports.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests"))

import clipsieve
import toy
import whole_run
from clipsieve.cli import main as command_line

Settings = dict[str, Any]

KILLS_PER_STAGE = 2


def start(arguments: list[str], settings: Settings, log: Path) -> BaseProcess:
    def child() -> None:
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        sys.exit(command_line([*arguments, *whole_run.as_arguments(settings)]))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def finish(arguments: list[str], settings: Settings, log: Path) -> float:
    """Returns the seconds that it took."""
    started, process = time.monotonic(), start(arguments, settings, log)
    process.join()
    assert process.exitcode == 0, f"{arguments} ended with {process.exitcode}; see {log}"
    return time.monotonic() - started


def outcome(settings: Settings) -> dict[str, str]:
    """Of a finished run, which must have left one model version and no MLflow run that seems to go on."""
    from mlflow import MlflowClient

    results = clipsieve.run(settings)
    assert all(result.cached for result in results.values())
    client = MlflowClient(settings["tracking.uri"], registry_uri=settings["tracking.uri"])
    (version,) = client.search_model_versions(f"name = '{settings['publish.name']}'")
    runs = client.search_runs([client.get_run(version.run_id).info.experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"], [run.info for run in runs]
    return whole_run.outcome({stage: result.path for stage, result in results.items()})


@contextmanager
def mlflow_server(folder: Path, port: int) -> Iterator[None]:
    """Ends by SIGKILL."""
    import requests

    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///server.db".split()
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "server.log").open("a") as log:
        arguments = [sys.executable, "-m", "mlflow", "server", *options]
        server = subprocess.Popen(arguments, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        while server.poll() is None:
            try:
                requests.get(f"http://127.0.0.1:{port}/health", timeout=60)
                break
            except requests.ConnectionError:
                time.sleep(0.5)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in (("--rounds", 10), ("--outages", 2), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=arguments.folder)).absolute()
    log, moments = folder / "stages.log", random.Random(arguments.seed)
    model = toy.write_model(folder / "model", toy.MODELS["siglip"], toy.SQUASH)
    inputs = whole_run.write_inputs(folder, model)
    inputs |= {"tracking.enabled": True, "train.steps": 12, "train.checkpoint_minutes": 0.002}

    def fresh(name: str, uri: str | None = None) -> Settings:
        """The first run's database is copied, as making its tables takes longer than all the stages."""
        if name != "first" and not uri:
            shutil.copy(folder / "first.db", folder / f"{name}.db")
        places = {"workdir": str(folder / name), "tracking.uri": uri or f"sqlite:///{folder / name}.db"}
        return inputs | places | {"tracking.experiment": name, "publish.name": name}

    stages = list(clipsieve.run(first := fresh("first")))
    clean, timed = outcome(first), fresh("timed")
    seconds = {stage: finish(["stage", stage], timed, log) for stage in stages}

    landed: Counter[str] = Counter()
    for number in range(arguments.rounds):
        settings = fresh(f"round{number}")
        for stage in stages:
            for _ in range(KILLS_PER_STAGE):
                kept, kill = whole_run.finished(settings["workdir"]), moments.choice([signal.SIGKILL, signal.SIGTERM])
                process = start(["stage", stage], settings, log)
                process.join(moments.uniform(0, seconds[stage]))
                if process.is_alive() and process.pid:
                    os.kill(process.pid, kill)
                process.join()
                assert process.exitcode in (0, -kill, 128 + kill), f"{stage} ended with {process.exitcode}; see {log}"
                assert whole_run.finished(settings["workdir"]).items() >= kept.items(), f"{stage} redid finished work"
                landed[stage] += process.exitcode != 0
            finish(["stage", stage], settings, log)
        assert outcome(settings) == clean, f"round {number} differs from the clean run"
    print(f"{landed.total()} kills in {arguments.rounds} runs, which all ended as the clean one: {dict(landed)}")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shutil.copy(folder / "first.db", folder / "server.db")
    for number in range(arguments.outages):
        settings, stage = fresh(f"outage{number}", f"http://127.0.0.1:{port}"), moments.choice(stages[1:-1])
        with mlflow_server(folder, port):
            process = start(["run"], settings, log)
            while process.is_alive() and not Path(settings["workdir"], "partial", stage).exists():
                time.sleep(0.005)
            time.sleep(moments.uniform(0, seconds[stage]))
        process.join()
        assert process.exitcode == 1, f"the run without its server ended with {process.exitcode}; see {log}"
        assert "finished work is kept" in log.read_text().splitlines()[-1], f"the last line of {log} is no advice"
        kept = whole_run.finished(settings["workdir"])
        with mlflow_server(folder, port):
            finish(["run"], settings, log)
            assert whole_run.finished(settings["workdir"]).items() >= kept.items()
            assert outcome(settings) == clean
        print(f"MLflow was killed once {stage} had begun: status 1, and the rerun ended as the clean one")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

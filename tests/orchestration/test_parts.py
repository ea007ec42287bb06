"""Mapped tasks in Airflow itself: its database, expansion and trigger rules, with a process for each command."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import clipsieve

pytest.importorskip("airflow")


def test_parts_share_a_stage_and_no_parts_hold_nothing_up(stored_run, tmp_path):
    settings = stored_run | {"select.method": "clip", "select.fraction": 0.25, "report.enabled": False}
    (home := tmp_path / "home").mkdir()
    shutil.copytree(Path(__file__).parents[2] / "dags", home / "dags")
    (home / "deployment.yaml").write_text(json.dumps({"defaults": settings, "parts": 2, "light": {"retries": 0}}))
    own = {"AIRFLOW_HOME": str(home), "CLIPSIEVE_DEPLOYMENT": str(home / "deployment.yaml")}
    environment = os.environ | own | {"AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    for command in (["db", "migrate"], ["dags", "test", "clipsieve_curate"]):
        subprocess.run([sys.executable, "-m", "airflow", *command], env=environment, check=True)

    with closing(sqlite3.connect(home / "airflow.db")) as database:
        rows = database.execute("SELECT task_id, state FROM task_instance").fetchall()
    states = {task: [state for name, state in rows if name == task] for task, _ in rows}
    assert states["embed_part"].count("success") == states["score_part"].count("success") == 2
    assert states["synthesize_part"] == states["synthesize"] == ["skipped"]
    assert states["select"] == states["summary"] == ["success"]

    (by_parts,) = Path(settings["workdir"]).glob("artifacts/select/*/subset.parquet")
    whole = clipsieve.run(settings | {"workdir": "other"}, until="select")["select"].path / "subset.parquet"
    assert pq.read_table(by_parts) == pq.read_table(whole)

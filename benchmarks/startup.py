"""What should feel instant: `--help`, a fully cached run, and parsing the DAGs."""

import os
import sys
import tempfile
from pathlib import Path

from common import measure, run_clipsieve, write_jpeg_shards

DAGS = Path(__file__).resolve().parents[1] / "dags" / "clipsieve_dags.py"
# Airflow's DAG processor has imported Airflow before it reads a file.
PARSE = "import runpy, sys, time, airflow.sdk; t = time.time(); runpy.run_path(sys.argv[1]); print(time.time() - t)"

if __name__ == "__main__":
    print(f"--help: {min(measure(sys.executable, '-m', 'clipsieve', '--help').seconds for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["AIRFLOW_HOME"] = str(folder / "airflow")
        parsed = min(float(measure(sys.executable, "-c", PARSE, DAGS).output.split()[-1]) for _ in range(3))
        print(f"DAG parsing: {parsed:.2f} s")
        settings = {"workdir": folder / "work", "pool.path": write_jpeg_shards(folder / "pool", 64, per_shard=8)}
        settings |= {"select.method": "clip", "train.scope": "heads", "train.steps": 2, "tracking.enabled": True}
        run_clipsieve(settings, "publish")
        print(f"a fully cached run: {min(run_clipsieve(settings, 'publish')[0].seconds for _ in range(3)):.2f} s")

"""What should feel instant: `--help`, a fully cached run, and parsing the DAGs."""

import os
import sys
import tempfile
from pathlib import Path

from common import measure, run_clipsieve, write_jpeg_shards

DAGS = Path(__file__).resolve().parents[1] / "dags" / "clipsieve_dags.py"
# Airflow's DAG processor imports the Airflow modules that a file names once, and then forks for each parse.
PARSE = """
import importlib, runpy, sys, time, airflow.sdk
from airflow.utils.file import iter_airflow_imports
started = time.time()
for module in iter_airflow_imports(sys.argv[1]):
    importlib.import_module(module)
imported = time.time()
runpy.run_path(sys.argv[1])
print(imported - started, time.time() - imported)
"""

if __name__ == "__main__":
    print(f"--help: {min(measure(sys.executable, '-m', 'clipsieve', '--help').seconds for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["AIRFLOW_HOME"] = str(folder / "airflow")
        os.environ["CLIPSIEVE_DEPLOYMENT"] = str(deployment := folder / "deployment.yaml")
        deployment.write_text("runner: kubernetes\n")
        runs = [measure(sys.executable, "-c", PARSE, DAGS).output.split()[-2:] for _ in range(3)]
        imports, parsing = (min(map(float, seconds)) for seconds in zip(*runs, strict=True))
        print(f"DAG parsing, with pod tasks: {parsing:.2f} s, and once {imports:.2f} s for Airflow's providers")
        settings = {"workdir": folder / "work", "pool.path": write_jpeg_shards(folder / "pool", 64, per_shard=8)}
        settings |= {"select.method": "clip", "train.scope": "heads", "train.steps": 2, "tracking.enabled": True}
        run_clipsieve(settings, "publish")
        print(f"a fully cached run: {min(run_clipsieve(settings, 'publish')[0].seconds for _ in range(3)):.2f} s")

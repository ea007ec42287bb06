"""Follows a promoted model back to its exact subset, from a fresh clone, through real servers.

    python e2e/lineage.py FOLDER [-p params.yaml]

It starts seaweedfs (`weed`, from conda-forge, on PATH) and MLflow on loopback, and keeps all else in the new FOLDER.
Without -p it uses the tests' tiny model and pool. A params.yaml needs absolute paths, a target and benchmarks.
"""

import argparse
import filecmp
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import boto3
import botocore.config
import pandas as pd

import clipsieve  # noqa: F401  (turns telemetry off before MLflow is imported)

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests"))
import toy
from servers import free_ports, mlflow_server, server

FRACTIONS = (0.1, 0.2, 0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-p", "--params", type=Path)
    arguments = parser.parse_args()
    if not shutil.which("weed"):
        sys.exit("this check needs seaweedfs; put `weed` on PATH")
    (folder := arguments.folder.resolve()).mkdir(parents=True)
    settings = ["-p", arguments.params.resolve()] if arguments.params else toy_settings(folder)
    isolate(folder)
    with s3_server(folder) as endpoint, mlflow_server(folder, "--artifacts-destination=mlflow") as uri:
        os.environ["MLFLOW_TRACKING_URI"] = uri
        project = set_up(folder, endpoint, settings)
        subset, version = run_side_by_side(project)
        use_dvc(project)
        promote(project, version)
        shutil.rmtree(project / ".dvc" / "cache")
        trace_back(folder, subset)
    print("passed")


def set_up(folder: Path, endpoint: str, settings: list) -> Path:
    project, origin = folder / "project", folder / "origin.git"
    versioning = ["-s", "version.name=check", "-s", "version.git_remote=origin", f"-sselect.fraction={FRACTIONS[0]}"]
    run("clipsieve", "init", project, "--remote", "s3://subsets/dvc", "--endpoint", endpoint, *settings, *versioning)
    run("git", "clone", "--quiet", "--bare", project, origin)
    run("git", "remote", "add", "origin", origin, cwd=project)
    return project


def run_side_by_side(project: Path) -> tuple[Path, int]:
    """`dvc repro` beside `clipsieve run` with another fraction. Returns the latter's subset and model version."""
    with subprocess.Popen(["dvc", "--quiet", "repro"], cwd=project) as repro:
        stages = json.loads(run("clipsieve", "run", "--json", f"-sselect.fraction={FRACTIONS[1]}", cwd=project))
    assert repro.returncode == 0
    listed = json.loads(run("clipsieve", "subset", "list", "--json", cwd=project))
    assert sorted(version["settings"]["select.fraction"] for version in listed) == list(FRACTIONS[:2])
    print(run("clipsieve", "subset", "diff", "check@v1", "check@v2", cwd=project))
    registration = json.loads(Path(stages["publish"]["path"], "registration.json").read_bytes())
    return Path(stages["select"]["path"]), registration["version"]


def use_dvc(project: Path) -> None:
    run("git", "add", "dvc.lock", "results", cwd=project)
    run("git", "commit", "--quiet", "--message", "Record the baseline", cwd=project)
    run("dvc", "exp", "run", "--set-param", f"select.fraction={FRACTIONS[2]}", cwd=project)
    changes = json.loads(run("dvc", "metrics", "diff", "--json", cwd=project))
    assert changes["results/select.json"]["pairs"]["diff"] > 0 and "results/embed.json" not in changes
    print(
        "dvc metrics diff:",
        changes["results/select.json"]["pairs"],
        changes["results/evaluate.json"].get("domain.adapted"),
    )
    run("dvc", "plots", "diff", cwd=project)
    assert "train_curves" in (project / "dvc_plots" / "index.html").read_text()


def promote(project: Path, version: int) -> None:
    import mlflow

    print(run("clipsieve", "promote", "--version", version, cwd=project))
    model = mlflow.pyfunc.load_model("models:/clipsieve@champion")
    answer = model.predict(
        pd.DataFrame({"image": [toy.colour_image("red", 0)]}),
        params={"classes": list(toy.COLOURS), "templates": ["a {c} patch"]},
    )
    assert answer["label"][0] == "red"


def trace_back(folder: Path, subset: Path) -> None:
    import mlflow

    tags = mlflow.MlflowClient().get_model_version_by_alias("clipsieve", "champion").tags
    print({key: value for key, value in tags.items() if key.startswith("subset.")})
    run("git", "clone", "--quiet", tags["subset.repository"], clone := folder / "clone")
    run("clipsieve", "subset", "get", "models:/clipsieve@champion", "-o", folder / "restored", cwd=clone)
    source = tags["subset.repository"], "subsets/check/data", "--rev", tags["subset.version"]
    run("dvc", "get", *source, "-o", folder / "restored-by-dvc")
    for restored in ("restored", "restored-by-dvc"):
        for name in ("subset.parquet", "subset.npy"):
            assert filecmp.cmp(subset / name, folder / restored / name, shallow=False)
    print(run("clipsieve", "subset", "export", tags["subset.version"], "-o", folder / "shards", cwd=clone))


def toy_settings(folder: Path) -> list[str]:
    values = {
        "model.name": toy.write_model(folder / "model", toy.MODELS["siglip"], toy.SQUASH),
        "pool.path": toy.write_shards(folder / "pool", toy.colour_pairs(120)),
        "target.path": toy.write_shards(folder / "target", toy.colour_pairs(16, first=1000)),
        "evaluate.path": toy.write_benchmark(folder / "colours", count=100),
        "select.method": "random",
        "train.scope": "both_heads",
        "train.learning_rate": 0.02,
        "promote.max_general_loss": "null",
    }
    return [f"--set={key}={value}" for key, value in values.items()]


def isolate(folder: Path) -> None:
    """No login, profile or setting of this machine is used."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_TRACKING_"))]:
        del os.environ[name]
    (empty := folder / "empty").touch()
    (gitconfig := folder / "gitconfig").write_text("[user]\nname = clipsieve\nemail = clipsieve@localhost\n")
    os.environ.update(
        AWS_ACCESS_KEY_ID="check",
        AWS_SECRET_ACCESS_KEY=secrets.token_hex(),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=str(empty),
        AWS_SHARED_CREDENTIALS_FILE=str(empty),
        DVC_SITE_CACHE_DIR=str(folder / "dvc-site"),
        GIT_CONFIG_GLOBAL=str(gitconfig),
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )


@contextmanager
def s3_server(folder: Path) -> Iterator[str]:
    login = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "check", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "s3").mkdir()
    names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", "-dir=s3", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=30", "-s3.port.iceberg=0"]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    s3 = boto3.client("s3", endpoint_url=endpoint, config=botocore.config.Config(retries={"max_attempts": 0}))
    command += [f"-{name}={port}" for name, port in ports.items()]
    with server("weed", command, folder, ready=lambda: s3.create_bucket(Bucket="subsets")):
        yield endpoint


def run(*command: object, cwd: Path | None = None) -> str:
    print("$", *command, flush=True)
    return subprocess.run(
        list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


if __name__ == "__main__":
    main()

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import toy
from clipsieve import cli  # turns telemetry off, before any library reads the setting

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny tensors gain nothing from more
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """No test reads the checkout's params.yaml or writes into the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the sample of real data is not beside the checkout")
    return SHARED_DATA


@pytest.fixture
def command(capsys):
    """Runs the command line in this process. Settings are given as a dictionary."""

    def run(*arguments, settings=None):
        overrides = [f"--set={key}={json.dumps(value)}" for key, value in (settings or {}).items()]
        capsys.readouterr()
        status = cli.main([*map(str, arguments), *overrides])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def logged(caplog, monkeypatch):
    """`caplog` for clipsieve's log, which an earlier test's command line may have taken over."""
    monkeypatch.setattr(cli.log, "propagate", True)
    caplog.set_level("INFO", cli.log.name)
    return caplog


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Making MLflow's tables takes seconds, so they are made once."""
    from mlflow import MlflowClient

    file = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowClient(f"sqlite:///{file}", registry_uri=f"sqlite:///{file}").search_registered_models()
    return file


@pytest.fixture
def database(tmp_path, empty_database):
    """The default database of the test's workdir."""
    (tmp_path / "work").mkdir(exist_ok=True)
    return shutil.copy(empty_database, tmp_path / "work")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return toy.write_model(tmp_path_factory.mktemp("models") / "clip", toy.MODELS["clip"])


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return toy.write_model(tmp_path_factory.mktemp("models") / "siglip", toy.MODELS["siglip"], toy.SQUASH)


@pytest.fixture
def image_run(tmp_path, tiny_siglip):
    """Settings for a run on 60 pool and 16 target images, without MLflow."""
    return {
        "workdir": str(tmp_path / "work"),
        "model.name": tiny_siglip,
        "pool.path": toy.write_shards(tmp_path / "pool", toy.colour_pairs(60)),
        "target.path": toy.write_shards(tmp_path / "target", toy.colour_pairs(16, first=1000)),
        "select.fraction": 0.3,
        "tracking.enabled": False,
    }


@pytest.fixture
def stored_run(tmp_path):
    """Settings for a run on 300 pool and 40 target embeddings, without a model or MLflow."""
    return {
        "workdir": str(tmp_path / "work"),
        "model.logit_scale": 20,
        "pool.path": toy.write_embeddings(tmp_path / "pool", *toy.clustered_embeddings(300, seed=1)),
        "pool.embeddings": "toy",
        "target.path": toy.write_embeddings(tmp_path / "target", *toy.clustered_embeddings(40, 2, topics=range(3))),
        "target.embeddings": "toy",
        "tracking.enabled": False,
    }

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from clipsieve import cli


@pytest.fixture(autouse=True)
def _own_configuration(tmp_path, monkeypatch):
    """As in a pod, git has no identity. Nothing reads or writes the machine's git and DVC settings."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (tmp_path / "gitconfig").write_text("[user]\nuseConfigOnly = true\n[init]\ndefaultBranch = main\n")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.delenv(f"GIT_{role}_NAME", raising=False)
        monkeypatch.delenv(f"GIT_{role}_EMAIL", raising=False)
    for name in ("SITE_CACHE", "GLOBAL_CONFIG", "SYSTEM_CONFIG"):
        monkeypatch.setenv(f"DVC_{name}_DIR", str(tmp_path / "dvc" / name))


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


@pytest.fixture
def client(database):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{database}", registry_uri=f"sqlite:///{database}")


@pytest.fixture
def quick_run(image_run):
    return image_run | {"select.method": "random", "train.scope": "heads", "train.steps": 3, "train.mix": 1}


@pytest.fixture
def tracked_run(quick_run, database):
    """Settings for a run that ends in a registered model."""
    return quick_run | {"tracking.enabled": True}


@pytest.fixture
def repository(tmp_path, command):
    """A repository whose DVC remote is the folder `storage`."""
    assert command("init", "repository", "--remote", "storage").status == 0
    return tmp_path / "repository"


@pytest.fixture
def git(tmp_path):
    """The user's own git commands."""

    def run(*arguments, folder=tmp_path / "repository"):
        user = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        done = subprocess.run(["git", *user, *map(str, arguments)], cwd=folder, check=True, stdout=subprocess.PIPE)
        return done.stdout.decode().rstrip()

    return run


@pytest.fixture
def versioned_run(quick_run, repository):
    return quick_run | {"version.name": "colours", "version.repository": str(repository)}

import subprocess

import pytest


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

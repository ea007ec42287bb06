from types import SimpleNamespace

import pytest

import clipsieve
import whole_run
from clipsieve.io import retry


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT_SECONDS", 0)


@pytest.fixture(scope="session")
def result_of():
    return lambda settings, until=None: whole_run.outcome(
        {stage: result.path for stage, result in clipsieve.run(settings, until=until).items()}
    )


@pytest.fixture(scope="session")
def clean(tmp_path_factory, tiny_siglip, result_of):
    """A whole run to which nothing happened."""
    folder = tmp_path_factory.mktemp("clean")
    settings = whole_run.write_inputs(folder, tiny_siglip) | {"workdir": str(folder / "work")}
    return SimpleNamespace(settings=settings, workdir=folder / "work", outcome=result_of(settings))


@pytest.fixture
def settings(clean, tmp_path):
    """The same run, not yet begun."""
    return clean.settings | {"workdir": str(tmp_path / "work")}

import pytest

from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job


@pytest.fixture
def values(tmp_path, tiny_siglip):
    return {"workdir": str(tmp_path / "work"), "model.name": tiny_siglip, "embed.precision": "fp32"}


@pytest.fixture
def job_on(values):
    """A job whose own benchmarks are at `path`."""
    return lambda path, **more: Job(settings_from(values | {"evaluate.path": str(path)} | more))


@pytest.fixture
def command(command, values):
    """Runs `clipsieve benchmarks ...` and gives its status, output and errors."""
    return lambda *words, **more: tuple(vars(command("benchmarks", *words, settings=values | more)).values())

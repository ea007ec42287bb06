import json

import pytest

from clipsieve.cli import main
from clipsieve.pipeline.config.load import settings_from
from clipsieve.pipeline.job import Job


@pytest.fixture
def values(tmp_path, tiny_siglip):
    return {"workdir": str(tmp_path / "work"), "model.name": tiny_siglip, "embed.precision": "fp32"}


@pytest.fixture
def job_on(values):
    """A job whose own benchmarks are at `path`."""
    return lambda path, **more: Job(settings_from(values | {"evaluate.path": str(path)} | more))


@pytest.fixture
def command(values, capsys):
    """Runs `clipsieve benchmarks ...` and gives its status, output and errors."""

    def run(*words, **more):
        options = [word for key, value in (values | more).items() for word in ("-s", f"{key}={json.dumps(value)}")]
        capsys.readouterr()
        return main(["benchmarks", *words, *options]), *capsys.readouterr()

    return run

import os
import tempfile

import pytest

from clipsieve import cli

# Airflow writes its configuration into its home when it is imported.
_home = tempfile.TemporaryDirectory()
os.environ["AIRFLOW_HOME"] = _home.name
os.environ.pop("CLIPSIEVE_DEPLOYMENT", None)


@pytest.fixture
def commands(monkeypatch, capsys):
    """Local tasks run in this process, which spares importing torch for each. Lists their commands."""
    ran = []

    def run_python(task, context, arguments):
        ran.append(arguments[2:])
        capsys.readouterr()
        status, printed = cli.main(arguments[2:]), capsys.readouterr()
        task.log.info("%s", printed.err)
        return status, printed.out or printed.err

    monkeypatch.setattr("clipsieve.orchestration.airflow.task.LocalTask.run_python", run_python)
    return ran

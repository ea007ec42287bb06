import pytest

from clipsieve.errors import UserError
from clipsieve.orchestration.up import airflow_home


def test_up_keeps_to_the_folder_that_it_made(tmp_path):
    assert airflow_home(tmp_path / "work") == airflow_home(tmp_path / "work") == tmp_path / "work/airflow"


def test_up_leaves_the_users_own_airflow_alone(tmp_path):
    (tmp_path / "airflow").mkdir()
    (tmp_path / "airflow/airflow.db").write_text("theirs")
    assert airflow_home(tmp_path) == airflow_home(tmp_path) == tmp_path / "clipsieve-airflow"
    assert [file.name for file in (tmp_path / "airflow").iterdir()] == ["airflow.db"]

    (tmp_path / "clipsieve-airflow/up.lock").unlink()
    with pytest.raises(UserError, match="use another workdir"):
        airflow_home(tmp_path)


def test_up_does_not_take_the_place_where_airflow_would_make_its_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AIRFLOW_HOME", raising=False)
    assert airflow_home(tmp_path) == tmp_path / "clipsieve-airflow"

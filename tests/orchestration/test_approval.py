"""From a run to a champion: the summary, the approval, and the scheduled run that does it all."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import toy

pytest.importorskip("airflow")

from airflow.sdk.exceptions import AirflowFailException

from clipsieve.orchestration.airflow.approval import approval_page
from orchestration.dag_runs import context_of, dags, run_dag

UI = "http://localhost:5000"


@pytest.fixture
def settings(image_run, database, tmp_path, commands):
    """For a model that passes the gate."""
    return image_run | {
        "tracking.enabled": True,
        "tracking.ui_url": UI,
        "evaluate.path": toy.write_benchmark(tmp_path / "colours"),
        "select.method": "random",
        "report.enabled": False,
        **{"train.scope": "heads", "train.steps": 100, "train.learning_rate": 0.02, "train.mix": 1},
        "promote.max_general_loss": None,
    }


@pytest.fixture
def tags(database):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{database}", registry_uri=f"sqlite:///{database}")
    return lambda version: client.get_model_version("clipsieve", version).tags


def test_a_version_is_summed_up_rejected_approved_and_then_left_alone(settings, tags, tmp_path):
    every = dags(defaults=settings)
    summary = run_dag(every["adapt"])["summary"]
    text = "\n".join(summary["lines"])
    assert "Subset: 18 of 60 pairs" in text and "Score: domain (colours)" in text and "version 1 of clipsieve" in text
    assert summary["links"]["Version"].startswith(f"{UI}/#/models/clipsieve/versions/1")

    rejected = run_dag(every["promote"], answer="Reject", reason="--too *few* scans")
    assert rejected["error"] == "Ana rejected the version: --too *few* scans" and rejected["promote"] == "failed"
    assert "| colours | +" in rejected["page"] and summary["links"]["Version"] in rejected["page"]
    assert "the general mean may lose any number of points" in rejected["page"]
    review = [tags(1)[f"promotion.{name}"] for name in ("decision", "reviewer", "reason")]
    assert review == ["rejected", "Ana", "--too *few* scans"]

    assert "set the form's Version to 1" in run_dag(every["promote"])["error"]
    approved = run_dag(every["promote"], {"version": "1"})
    assert r"rejected by Ana: --too \*few\* scans" in approved["page"]
    assert approved["promote"]["champion"] == 1 and approved["record_rejection"] == "skipped"
    assert (tags(1)["promotion.decision"], tags(1)["promotion.reviewer"]) == ("promoted", "Ana")

    again = run_dag(every["promote"])
    assert again["approve"] == again["promote"] == "skipped" and not {"page", "error"} & set(again)

    other = {"own_benchmarks": toy.write_benchmark(tmp_path / "others", first=20_000)}
    run_dag(every["adapt"], other | {"overrides": ["seed=1"]})
    assert "switch on Evaluate champion" in run_dag(every["promote"])["error"]
    judged = run_dag(every["promote"], other | {"evaluate_champion": True, "approval": False})
    assert "Evaluate champion" not in judged.get("error", "") and "  others: " in tags(2)["promotion.summary"]


@pytest.mark.parametrize("answer", [None, {"approved": False, "version": 4}, {"approved": True, "version": 3}])
def test_nothing_but_an_approval_of_this_version_promotes_it(commands, answer):
    task = dags()["promote"].get_task("promote")
    results = {
        "check": {"name": "m", "version": 4, "against": 1},
        ("approve", "answer"): answer and answer | {"name": "m"},
    }
    with pytest.raises(AirflowFailException, match="nobody has approved version 4"):
        task.execute(context_of(task, results=results))
    assert not commands


@pytest.mark.parametrize("step", ["promote", "record_rejection"])
def test_an_answer_is_about_the_model_that_was_shown_whatever_params_yaml_names_by_then(commands, database, step):
    Path("params.yaml").write_text("publish: {name: next_domain}")
    task, shown = dags()["promote"].get_task(step), {"name": "shown", "version": 4, "against": 1}
    answer = shown | {"approved": step == "promote", "reviewer": "Ana", "reason": ""}
    with pytest.raises(AirflowFailException, match="no version 4 of shown"):
        task.execute(context_of(task, results={"check": shown, ("approve", "answer"): answer}))


def test_the_page_has_the_worst_benchmark_first_and_names_stay_text():
    def change(points):
        return {"change": points, "low": points - 1, "high": points + 1}

    changes = {"domain": change(2), "general": None, "benchmarks": {"good": change(5), "a|[b](c)\n# d": change(-1)}}
    decision = {"version": 2, "against": 1, "bases": {"base": changes}, "limits": [], "rejection": None, "url": None}
    assert approval_page(decision | changes).splitlines()[4:7] == [
        "| **Domain mean** | +2.00 | +1.00 to +3.00 | +2.00 |",
        r"| a\|\[b\](c) \# d | -1.00 | -2.00 to +0.00 | -1.00 |",
        "| good | +5.00 | +4.00 to +6.00 | +5.00 |",
    ]


def uids(results):
    return pq.read_table(Path(results["select"]["path"], "subset.parquet"))["uid"].to_pylist()


@pytest.mark.parametrize("versioned", [False, True])
def test_a_schedule_extends_the_subset_only_when_the_pool_has_changed(settings, commands, command, versioned):
    if versioned:
        assert command("init", "repository").status == 0
        settings |= {"version.name": "colours", "version.repository": "repository"}
    else:  # a screen's key follows the subset that is extended, which is no change of the pool
        settings |= {"embed.screen": True, "select.method": "coverage"}
    refresh = dags(defaults=settings, schedule="@daily")["refresh"]
    first = run_dag(refresh, answer="Reject")
    assert first["summary"]["version"] == 1 and "page" in first

    commands.clear()
    idle = run_dag(refresh)
    assert len(commands) == 1 and not {"page", "error"} & set(idle)

    toy.write_shards(Path(settings["pool.path"], "later"), toy.colour_pairs(40, first=100))
    grown = run_dag(refresh)
    assert (len(uids(grown)), uids(grown)[:18], grown["promote"]["champion"]) == (30, uids(first), 2)
    extended = json.loads(Path(grown["plan"]["params"]).read_bytes())["select"]["extend"]
    assert extended == ("colours@v1" if versioned else first["select"]["path"])
    assert run_dag(refresh)["plan"]["unchanged"]


def test_a_schedule_refuses_to_lose_decisions_or_to_train_in_vain(settings):
    Path("decisions.csv").write_text(f"uid,action\n{toy.colour_pairs(1)[0][0]},drop\n")
    every = dags(defaults=settings, schedule="@daily")
    run_dag(every["adapt"], {"decisions": "decisions.csv", "overrides": ["train.steps=1"]})
    toy.write_shards(Path(settings["pool.path"], "later"), toy.colour_pairs(4, first=100))
    assert "was made with decisions" in run_dag(every["refresh"])["error"]
    assert "needs scores" in run_dag(every["refresh"], {"overrides": ["evaluate.path=null"]})["error"]

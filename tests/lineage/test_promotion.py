import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clipsieve
import toy
from clipsieve.registry.gate import judge
from clipsieve.settings.results import Promote

IMAGES = 400
BASE = {"domain": 40, "general": 70, "chest": 60, "captions": 20, "general_captions": 50}


def write_accuracies(folder, accuracies, identity="ab"):
    """Predictions that get the first so many per cent of each benchmark right, in format 1, with the images' names."""
    folder.mkdir(parents=True)
    for name, accuracy in accuracies.items():
        ranks = (np.arange(IMAGES) >= accuracy * IMAGES / 100).astype(int)
        task, metric = ("retrieval", "text_recall_at_1") if "captions" in name else ("classification", "acc1")
        kind = "general" if "general" in name else "domain"
        about = {"format": 1, "name": name, "identity": identity, "kind": kind, "task": task, "metric": metric}
        rows = {"name": [f"/scans/{row}.png" for row in range(IMAGES)], "rank": ranks, "caption_rank": ranks}
        pq.write_table(pa.table(rows, metadata={"clipsieve": json.dumps(about)}), folder / f"{name}.parquet")
    return folder


@pytest.fixture
def register(client, tmp_path):
    """Adds a candidate with these accuracies. It has no weights or manifest, and the workdir has no copy."""
    client.create_registered_model("clipsieve")
    experiment = client.create_experiment("test", (tmp_path / "files").as_uri())

    def add(identity="ab", base=BASE, **accuracies):
        run, tags = client.create_run(experiment).info, {"base_model.identity": str(base)}
        if accuracies:
            of_base = {name: base[name] for name in accuracies}
            write_accuracies(tmp_path / "evaluation/predictions/base", of_base, identity)
            write_accuracies(tmp_path / "evaluation/predictions/adapted", accuracies, identity)
            client.log_artifacts(run.run_id, tmp_path / "evaluation", f"evaluations/{identity}")
            tags["evaluation.identity"] = identity
            shutil.rmtree(tmp_path / "evaluation")
        version = client.create_model_version("clipsieve", run.artifact_uri, run.run_id, tags)
        client.set_registered_model_alias("clipsieve", "candidate", version.version)

    return add


def champion(client):
    return client.get_registered_model("clipsieve").aliases.get("champion")


def test_a_worse_version_leaves_the_champion_its_alias(register, client, command, monkeypatch):
    register(domain=60, general=70)
    assert command("promote").status == 0
    register(domain=50, general=70)  # better than the base, so it would pass if the champion were missed
    monkeypatch.delattr(type(client), "search_model_versions")  # its results can lack their aliases

    refused = command("promote", "--json")
    decision = json.loads(refused.out)
    assert (refused.status, decision["against"], decision["champion"], champion(client)) == (3, 1, 1, 1)
    assert decision["domain"]["low"] < decision["domain"]["change"] == -10 < decision["domain"]["high"]
    assert "judging version 2 of clipsieve against version 1" in refused.err
    assert "refused: the gain on the domain" in refused.err
    assert client.get_model_version("clipsieve", 2).tags["promotion.summary"] == decision["summary"]


def test_an_approval_pins_the_version_and_is_checked_again(register, client, command):
    register(domain=60, general=70)
    approved = json.loads(command("promote", "--check", "--json").out)
    assert (approved["passed"], approved["against"], champion(client)) == (True, None, None)

    register(domain=70, general=70)
    for _ in range(2):  # a retried task
        assert (command("promote", "--version", approved["version"]).status, champion(client)) == (0, 1)
    assert command("promote").status == 0
    assert (command("promote", "--version", 1).status, champion(client)) == (3, 2)


def test_a_rejection_stays_on_the_version_until_it_is_promoted_by_its_number(register, client, command):
    def tags():
        return client.get_model_version("clipsieve", 1).tags

    register(domain=60, general=70)
    command("promote", "--check")
    for _ in range(2):  # a retried task
        assert command("promote", "--reject", "--reviewer=Ana", "--reason=too few\nscans\x1b").status == 0
    assert (tags()["promotion.reviewer"], tags()["promotion.reason"]) == ("Ana", "too few scans")
    assert tags()["promotion.summary"].startswith("clipsieve version 1: rejected by Ana: too few scans\ndomain: +20.00")

    assert (command("promote").status, champion(client)) == (3, None)
    again = command("promote", "--check", "--version", 1)
    assert again.status == 0 and "rejected by Ana: too few scans" in again.out
    assert tags()["promotion.decision"] == "rejected" and "passed" not in str(tags())

    assert (command("promote", "--version", 1, "--reviewer=Ben").status, champion(client)) == (0, 1)
    assert (tags()["promotion.decision"], tags()["promotion.reviewer"]) == ("promoted", "Ben")
    assert tags()["promotion.reason"] == "no reason was given"
    too_late = command("promote", "--reject")
    assert too_late.status == 2 and "rollback" in too_late.err


@pytest.mark.parametrize(
    ("challenger", "reason"),
    [
        ({"domain": 60.25, "general": 70}, "may be as low as +0.00"),  # one more image right is luck
        ({"domain": 80, "general": 60}, "promote.max_general_loss"),
        ({"domain": 80, "general": 70, "identity": "cd"}, "not measured on the same benchmarks"),
        ({"domain": 80}, "not measured on the same benchmarks"),
        ({}, "never evaluated"),
    ],
)
def test_a_refusal_says_why(register, client, command, challenger, reason):
    register(domain=60, general=70)
    command("promote")
    register(**challenger)
    refused = command("promote")
    assert (refused.status, champion(client)) == (3, 1)
    assert reason in refused.out


@pytest.mark.parametrize("loser", ["chest", "captions", "general_captions"])
def test_a_clear_loss_on_one_benchmark_is_refused_and_every_change_is_listed(register, command, loser):
    register(**BASE | {"domain": 80, loser: BASE[loser] - 5})
    refused = command("promote", "--json")
    decision = json.loads(refused.out)
    assert (refused.status, len(decision["reasons"])) == (3, 1)
    assert f"{loser} loses 5.00 points" in refused.err
    changes = dict.fromkeys(BASE, 0) | {"domain": 40, loser: -5}
    assert {name: change["change"] for name, change in decision["benchmarks"].items()} == pytest.approx(changes)
    assert all(f"  {name}: {change:+.2f} points" in decision["summary"] for name, change in changes.items())
    assert command("promote", settings={"promote.max_benchmark_loss": 6}).status == 0


def test_a_small_or_an_unclear_loss_passes(tmp_path):
    old = write_accuracies(tmp_path / "old", BASE)
    new = write_accuracies(tmp_path / "new", BASE | {"domain": 80, "chest": 57, "captions": 16})
    rows = pq.read_table(new / "captions.parquet")  # the same score, but on other images
    pq.write_table(rows.take(np.arange(IMAGES)[::-1]), new / "captions.parquet")
    verdict = judge(old, new, Promote())
    assert verdict.benchmarks["captions"]["change"] == pytest.approx(-4)
    assert verdict.reasons == []


@pytest.mark.parametrize("limit", [20, None])
def test_a_wider_limit_on_forgetting_holds_for_each_general_benchmark(register, command, limit):
    register(domain=80, general=60)
    assert command("promote", settings={"promote.max_general_loss": limit}).status == 0


@pytest.mark.parametrize("trained_on_from_the_champion", [False, True])
@pytest.mark.parametrize(("loser", "step"), [("general", 1.25), ("chest", 2)])
def test_losses_do_not_add_up_over_champions(register, client, command, loser, step, trained_on_from_the_champion):
    first = BASE | {"domain": 60, loser: BASE[loser] - step}
    register(**first)
    assert command("promote").status == 0
    second = first | {"domain": 80, loser: first[loser] - step}
    register(base=first if trained_on_from_the_champion else BASE, **second)
    refused = command("promote")
    assert (refused.status, champion(client)) == (3, 1)
    assert "refused: against the base model" in refused.err


def test_new_predictions_pair_with_a_champions_that_name_their_images(tracked_run, client, command, tmp_path):
    settings = tracked_run | {"evaluate.path": toy.write_benchmark(tmp_path / "colours")}
    old = clipsieve.run(settings)["evaluate"]
    client.set_registered_model_alias("clipsieve", "champion", 1)
    for manifest in list(tmp_path.glob("work/mlflow/*/artifacts/*/*/manifest.json")):
        manifest.unlink()
    (stored,) = tmp_path.glob("work/mlflow/*/artifacts/evaluations/*/predictions")
    shutil.copytree(old.path / "predictions", stored, dirs_exist_ok=True)
    assert "name" in pq.read_schema(stored / "adapted/colours.parquet").names

    new = clipsieve.run(settings | {"train.steps": 100, "train.learning_rate": 0.02})["evaluate"]
    shutil.rmtree("work/artifacts")
    decision = json.loads(command("promote", "--json", settings={"promote.max_general_loss": None}).out)
    gain = new.summary["domain"]["adapted"] - old.summary["domain"]["adapted"]
    assert (decision["champion"], decision["domain"]["change"]) == (2, pytest.approx(gain))
    assert command("rollback").status == 0


def test_unmeasured_forgetting_passes_only_without_a_limit(register, command):
    register(domain=60)
    assert "forgetting is unknown" in command("promote").out
    assert command("promote", settings={"promote.max_general_loss": None}).status == 0


def test_rollback_walks_back_through_the_champions(register, client, command):
    assert "no champion" in command("rollback").err
    for domain in (50, 60, 55, 70):
        register(domain=domain, general=70)
        command("promote")
    assert "never champion" in command("rollback", "--to", 3).err
    assert json.loads(command("rollback", "--json").out) == {"name": "clipsieve", "from": 4, "champion": 2}
    assert "it was rolled back" in command("promote").out
    assert (command("rollback").status, champion(client)) == (0, 1)
    assert (command("rollback").status, champion(client)) == (2, 1)
    assert (command("rollback", "--to", 4).status, champion(client)) == (0, 4)


def test_a_rollback_returns_to_a_rejected_version_only_by_its_number(register, client, command):
    for domain in (50, 60):
        register(domain=domain, general=70)
        command("promote")
    command("promote", "--version", 1, "--reject", "--reviewer=Ana", "--reason=leaked test set")
    refused = command("rollback")
    assert (refused.status, champion(client)) == (2, 2) and "rejected by Ana: leaked test set" in refused.err
    assert (command("rollback", "--to", 1).status, champion(client)) == (0, 1)
    tags = client.get_model_version("clipsieve", 1).tags
    assert (tags["promotion.decision"], tags["promotion.reviewer"]) == ("restored", "")

    assert command("promote", "--check", "--version", 2).status == 0
    assert client.get_model_version("clipsieve", 2).tags["promotion.decision"] == "rolled back"


def test_an_approval_is_recorded_by_the_retry_of_a_promotion_that_was_cut_off(register, client, command, monkeypatch):
    from mlflow import MlflowException

    set_tag = type(client).set_model_version_tag

    def until_the_alias_moves(*arguments):
        if champion(client):
            raise MlflowException("the server went away")
        set_tag(*arguments)

    register(domain=60, general=70)
    command("promote", "--reject", "--reviewer=Ana")
    with monkeypatch.context() as outage:
        outage.setattr(type(client), "set_model_version_tag", until_the_alias_moves)
        assert (command("promote", "--version", 1, "--reviewer=Ben").status, champion(client)) == (1, 1)
    for reviewer in ("Ben", "Cy"):  # the second comes too late
        assert command("promote", "--version", 1, "--reviewer", reviewer).status == 0
    tags = client.get_model_version("clipsieve", 1).tags
    assert (tags["promotion.decision"], tags["promotion.reviewer"]) == ("promoted", "Ben")


def test_a_missing_registry_or_version_is_bad_input(command, register):
    register(domain=60, general=70)
    for arguments, settings in [((), {"workdir": "typo"}), ((), {"publish.name": "typo"}), (("--version", 9), {})]:
        failed = command("promote", *arguments, settings=settings)
        assert failed.status == 2 and "check" in failed.err


def test_a_real_run_is_judged_from_the_registry_alone(tracked_run, command, tmp_path):
    settings = tracked_run | {"evaluate.path": toy.write_benchmark(tmp_path / "colours"), "train.steps": 100}
    gain = clipsieve.run(settings | {"train.learning_rate": 0.02})["evaluate"].summary["domain"]["gain"]
    for folder in ("work/artifacts", "colours", "pool"):
        shutil.rmtree(folder)
    decision = json.loads(command("promote", "--json", settings={"promote.max_general_loss": None}).out)
    assert decision["domain"]["change"] == pytest.approx(gain)
    assert decision["champion"] == 1


def test_a_champion_from_other_benchmarks_can_be_evaluated_afresh(tracked_run, client, command, tmp_path):
    clipsieve.run(tracked_run | {"evaluate.path": toy.write_benchmark(tmp_path / "old")})
    client.set_registered_model_alias("clipsieve", "champion", 1)
    new = {"evaluate.path": toy.write_benchmark(tmp_path / "new", first=20_000), "promote.max_general_loss": None}
    better = clipsieve.run(tracked_run | new | {"train.steps": 100, "train.learning_rate": 0.02})

    assert "--evaluate-champion" in command("promote", settings=new).out
    assert command("promote", "--evaluate-champion").status == 2
    decision = json.loads(command("promote", "--evaluate-champion", "--json", settings=new).out)
    scores = [run["evaluate"].summary["domain"]["adapted"] for run in (clipsieve.run(tracked_run | new), better)]
    assert (decision["champion"], decision["domain"]["change"]) == (2, pytest.approx(scores[1] - scores[0]))


@given(st.integers(0, 100), st.integers(0, 100), st.integers(0, 100))
def test_no_model_passes_without_a_gain_or_beyond_the_limit(tmp_path_factory, old, new, general):
    folder, rule = tmp_path_factory.mktemp("gate"), Promote()
    first = write_accuracies(folder / "first", {"domain": old, "general": 70})
    second = write_accuracies(folder / "second", {"domain": new, "general": general})
    passed = not judge(first, second, rule).reasons
    assert not passed or (new > old and general >= 70 - rule.max_general_loss)
    assert passed or new < old + 3 or general < 70

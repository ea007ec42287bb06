"""Kills, a full disk and damaged artifacts. The rerun must end exactly as a clean run does."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest

import clipsieve
import whole_run
from clipsieve.cli import main
from clipsieve.settings.load import load_settings
from clipsieve.stages.job import Job

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_child(arguments, settings, prepare):
    """The command line's status and messages, in a fork, which has torch imported already."""

    def child():
        with os.fdopen(writing, "w") as sys.stderr:
            prepare()
            status = main([*arguments, *whole_run.as_arguments(settings)])
        sys.stderr = sys.__stderr__
        sys.exit(status)

    reading, writing = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    os.close(writing)
    with os.fdopen(reading) as pipe:
        messages = pipe.read()
    process.join()
    return process.exitcode, messages


def signal_at_write(number, kill):
    """Counts each time that a file of the unfinished work is opened, made or moved."""
    seen = count()

    def watch(event, details):
        if event in ("open", "os.mkdir", "os.rename") and "/partial/" in str(details[0]) and next(seen) == number:
            os.kill(os.getpid(), kill)

    return lambda: sys.addaudithook(watch)


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGTERM])
def test_every_stage_killed_as_it_writes_ends_as_a_clean_run(clean, settings, command, result_of, kill):
    job, moments = Job(load_settings(None, settings)), random.Random(int(kill))
    plan = job.plan()
    for stage in plan:
        before = whole_run.finished(settings["workdir"])
        number = moments.randrange(30, 50) if stage == "embed" else moments.randrange(2, 6)
        status, _ = in_child(["stage", stage], settings, signal_at_write(number, kill))
        assert status == (-kill if kill == signal.SIGKILL else 128 + kill), stage
        assert job.store.find(stage, job.key(stage)) is None
        if later := next((other for other in plan if stage in job.reads(other)), None):
            refusal = command("stage", later, settings=settings)
            assert (refusal.status, "has not finished" in refusal.err) == (2, True)
        kept = whole_run.finished(settings["workdir"])
        assert kept.items() >= before.items()
        assert kept, "the shards that were done before the kill are kept"
        assert command("stage", stage, settings=settings).status == 0
        assert whole_run.finished(settings["workdir"]).items() >= kept.items()
    assert result_of(settings) == clean.outcome


def test_a_full_disk_in_every_stage_gives_one_line_and_spoils_nothing(clean, settings, command, result_of):
    """A limit on file size makes every library's real write fail part of the way, as a full disk does."""
    job = Job(load_settings(None, settings))
    for stage in job.plan():
        largest = max(
            file.stat().st_size for file in (clean.workdir / "artifacts" / stage).rglob("*") if file.is_file()
        )
        for room in (10, largest // 2):
            limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
            status, messages = in_child(["stage", stage], settings, limit)
            assert status == 1, messages
            assert "finished work is kept" in messages.splitlines()[-1], messages
        assert command("stage", stage, settings=settings).status == 0
    assert result_of(settings) == clean.outcome


@pytest.mark.parametrize("damage", ["truncate", "delete", "cut marker"])
def test_damaged_artifacts_of_every_kind_are_made_again(clean, settings, result_of, damage):
    workdir = shutil.copytree(clean.workdir, Path(settings["workdir"]))
    for kind in (workdir / "artifacts").iterdir():
        folder = min(kind.iterdir())
        files = [
            file
            for file in folder.rglob("*")
            if file.is_file() and (file.name == "artifact.json") == (damage == "cut marker")
        ]
        for file in sorted(files)[-1:]:
            file.unlink() if damage == "delete" else os.truncate(file, file.stat().st_size // 2)
    untouched = whole_run.finished(workdir)
    assert result_of(settings) == clean.outcome
    features = [
        marker for marker in untouched.items() & whole_run.finished(workdir).items() if "features" in marker[0].parts
    ]
    assert len(features) == 3  # of four


def test_a_cut_digest_is_harmless(clean, settings):
    workdir = shutil.copytree(clean.workdir, Path(settings["workdir"]))
    for file in workdir.glob("digests/*"):
        os.truncate(file, 10)
    assert all(result.cached for result in clipsieve.run(settings).values())


def test_a_damaged_receipt_is_written_again_and_leads_to_the_same_run(stored_run, database):
    from mlflow import MlflowClient

    settings = stored_run | {"tracking.enabled": True}
    clipsieve.run(settings, until="hygiene")
    (receipt,) = Path(settings["workdir"]).glob("runs/*")
    whole = receipt.read_bytes()
    for damaged in (b"", whole[:10], bytes(len(whole)), b"\xff", b"[]", b"null", b'{"format": 1, "stages": 3}'):
        receipt.write_bytes(damaged)
        assert all(result.cached for result in clipsieve.run(settings, until="hygiene").values())
        assert receipt.read_bytes() == whole
    assert len(MlflowClient(f"sqlite:///{database}").search_runs(["1"])) == 1

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pyarrow.parquet as pq
import pytest

import clipsieve
import pools
import toy
from clipsieve.errors import ServiceError, UserError
from clipsieve.features.subsets import read_subset
from clipsieve.readers.decisions import Decision, editing_decisions
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source
from clipsieve.versioning import subset_versions

OWN_FILES = ["subsets/colours/.gitignore", "subsets/colours/data.dvc", "subsets/colours/record.json"]


def version(settings):
    return clipsieve.run(settings, until="version")["version"]


def selected(settings):
    return read_subset(clipsieve.run(settings, until="select")["select"].path)


def test_versioning_commits_only_its_own_files(versioned_run, repository, git):
    (repository / "staged.txt").write_text("staged")
    git("add", "staged.txt")
    (repository / "staged.txt").write_text("and then edited")
    (repository / "params.yaml").write_text("seed: 1\n")
    (repository / "untracked.txt").write_text("untracked")
    git("config", "merge.autoStash", "true")
    before = git("status", "--porcelain"), git("diff", "--cached"), git("diff")

    for number, fraction in enumerate((0.3, 0.5), 1):
        settings = versioned_run | {"select.fraction": fraction}
        assert version(settings).summary["tag"] == f"colours@v{number}" == git("describe")
        assert read_subset(repository / "subsets/colours/data") == selected(settings)
    assert git("diff", "--name-only", "HEAD~2", "HEAD").split() == OWN_FILES
    assert (git("status", "--porcelain"), git("diff", "--cached"), git("diff")) == before


def test_the_users_edits_to_a_version_are_kept(versioned_run, repository, git):
    version(versioned_run)
    (notes := repository / "subsets/colours/data/notes.txt").write_text("mine")
    version(versioned_run | {"select.fraction": 0.4})
    (record := repository / "subsets/colours/record.json").write_text("mine")
    assert version(versioned_run | {"select.fraction": 0.5}).summary["tag"] == "colours@v3"
    assert notes.read_text() == record.read_text() == "mine"


def test_the_same_subset_is_one_version(versioned_run, tmp_path, git):
    first = version(versioned_run)
    version(versioned_run | {"select.fraction": 0.5})
    resharded = toy.write_shards(tmp_path / "resharded", toy.colour_pairs(60)[::-1], per_shard=7)
    again = version(versioned_run | {"pool.path": resharded})
    assert not again.cached and again.summary == first.summary

    recaptioned = [(uid, image, f"{caption} again") for uid, image, caption in toy.colour_pairs(60)]
    edited = version(versioned_run | {"pool.path": toy.write_shards(tmp_path / "edited", recaptioned)})
    assert edited.summary["tag"] == "colours@v3" and edited.summary["pool"] != first.summary["pool"]


def test_the_cache_hides_no_missing_tag_or_new_remote(versioned_run, command, git, tmp_path):
    version(versioned_run)
    assert version(versioned_run).cached
    git("tag", "--delete", "colours@v1")
    assert not version(versioned_run).cached and git("tag") == "colours@v1"

    command("init", "other")
    elsewhere = versioned_run | {"version.repository": "other"}
    assert "not pushed" in version(elsewhere).summary["headline"]
    command("init", "other", "--remote", "later")
    assert version(elsewhere).summary["tag"] == "colours@v1" == git("tag", folder="other")
    assert list((tmp_path / "later").rglob("*.dir"))


def test_a_failed_push_leaves_no_tag_and_shows_no_login(versioned_run, command, git):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    from threading import Thread

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        command("init", "guarded", "--remote", f"http://me:hunter2@127.0.0.1:{server.server_port}/data")
        failed = command("run", "--until", "version", settings=versioned_run | {"version.repository": "guarded"})
        server.shutdown()
    assert failed.status == 1 and "DVC failed using http://127.0.0.1" in failed.err
    assert git("tag", folder="guarded") == ""
    assert "hunter2" not in failed.err + git("log", "--patch", folder="guarded")


def test_a_models_tags_lead_a_fresh_clone_to_its_subset(versioned_run, tracked_run, client, command, git, tmp_path):
    git("clone", "--quiet", "--bare", ".", "../origin.git")
    git("remote", "add", "origin", tmp_path / "origin.git")
    settings = versioned_run | tracked_run | {"version.git_remote": "origin"}
    clipsieve.run(tracked_run)  # versioning it later adds to the same model version
    clipsieve.run(settings)
    version(settings | {"select.fraction": 0.5})
    tags, expected = client.get_model_version("clipsieve", 1).tags, selected(settings)
    shutil.rmtree("repository")
    shutil.rmtree("work/artifacts")

    git("clone", "--quiet", tags["subset.repository"], "clone", folder=tmp_path)
    assert git("rev-parse", f"{tags['subset.version']}^{{commit}}", folder="clone") == tags["subset.commit"]
    got = command("subset", "get", "models:/clipsieve@candidate", "-o", "got", settings={"version.repository": "clone"})
    assert got.status == 0 and read_subset(Path("got")) == expected

    command("init", "namesake")
    version(versioned_run | {"version.repository": "namesake", "seed": 1})
    wrong = command("subset", "get", "models:/clipsieve/1", settings={"version.repository": "namesake"})
    assert wrong.status == 2 and "is not the subset of" in wrong.err


def test_two_clones_that_race_for_a_number_get_one_each(versioned_run, git, tmp_path, monkeypatch):
    git("clone", "--quiet", "--bare", ".", "../origin.git")
    git("clone", "--quiet", ".", "../rival")
    settings = versioned_run | {"version.git_remote": str(tmp_path / "origin.git")}
    push = subset_versions._push

    def push_after_the_rival(*arguments):
        monkeypatch.setattr(subset_versions, "_push", push)
        version(settings | {"version.repository": "rival", "workdir": "rivals-work", "select.fraction": 0.5})
        push(*arguments)

    monkeypatch.setattr(subset_versions, "_push", push_after_the_rival)
    assert version(settings).summary["tag"] == "colours@v2"
    assert git("show-ref", "--tags") == git("show-ref", "--tags", folder="origin.git")

    shutil.rmtree("origin.git")
    with pytest.raises(ServiceError, match="git fetch failed"):
        version(settings | {"select.fraction": 0.7})


def test_concurrent_runs_damage_neither_dvc_nor_each_other(stored_run, repository, command, git):
    from dvc.repo import Repo

    settings = stored_run | {"select.method": "random", "version.name": "toy", "version.repository": str(repository)}
    each = [settings | {"select.fraction": fraction} for fraction in (0.2, 0.4)]
    # Both wait at the last moment, so that they reach git and DVC together.
    code = (
        "import clipsieve, clipsieve.versioning.subset_contents, dvc.repo; s = {}; clipsieve.run(s, until='select'); "
        + ("print(flush=True); input(); print(clipsieve.run(s, until='version')['version'].summary['tag'])")
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", code.format(run_settings)], **pipes) for run_settings in each]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        print(file=run.stdin, flush=True)
    tags = [run.communicate()[0].strip() for run in runs]

    assert sorted(tags) == ["toy@v1", "toy@v2"] and len(list(Path("work/artifacts/embed").iterdir())) == 1
    assert git("status", "--porcelain") == "" and git("describe") == "toy@v2"
    with Repo(str(repository)) as dvc:
        assert dvc.status([str(repository / "subsets/toy/data.dvc")]) == {}
    shutil.rmtree(repository / ".dvc/cache")
    for tag, run_settings in zip(tags, each, strict=True):
        assert command("subset", "get", tag, settings=run_settings).status == 0
        assert read_subset(Path(tag)) == selected(run_settings)


@pytest.mark.parametrize("synthetic", [False, True])
def test_prototypes_are_versioned_but_real_images_are_not(versioned_run, command, monkeypatch, synthetic):
    from clipsieve.synthesis.output import read_pairs

    def as_if_generated(folder):
        """The first is a new picture, and the second a copy of a real one."""
        pairs = read_pairs(folder).drop_columns(["synthetic", "copy"])
        flags = {"synthetic": [True, True, False, False], "copy": [False, True, False, False]}
        return pairs.append_column("synthetic", [flags["synthetic"]]).append_column("copy", [flags["copy"]])

    settings = versioned_run | {"synthesize.pairs": 4, "synthesize.decoder": "nearest"}
    settings |= {"tracking.share_examples": True}
    prototypes = clipsieve.run(settings, until="synthesize")["synthesize"].path
    read = as_if_generated if synthetic else read_pairs
    monkeypatch.setattr("clipsieve.synthesis.output.pair_tables", lambda folder: [read(folder)])
    version(settings)
    command("subset", "get", "colours", "-o", "got", settings=settings)
    assert read_pairs(Path("got/synthetic")).to_pylist() == read(prototypes).to_pylist()
    assert [file.name for file in Path("got").rglob("*.png")] == ["00000.png"] * synthetic
    assert version(versioned_run).summary["tag"] == "colours@v2"


def test_list_and_diff(versioned_run, command, git):
    git("tag", "other-tool@v1")
    each = [versioned_run, versioned_run | {"seed": 1, "select.fraction": 0.5}]
    first, second = ({*selected(settings)["uid"].to_pylist()} for settings in each if version(settings))

    listed = json.loads(command("subset", "list", "--json", settings=versioned_run).out)
    assert [(entry["tag"], entry["pairs"]) for entry in listed] == [("colours@v1", 18), ("colours@v2", 30)]
    assert "colours@v2" in command("subset", "list", "colours", settings=versioned_run).out
    diff = json.loads(command("subset", "diff", "colours@v1", "colours", "--json", "--uids", settings=each[0]).out)
    assert (set(diff["uids"]["added"]), set(diff["uids"]["removed"])) == (second - first, first - second)
    assert diff["kept"] == len(first & second)
    assert diff["differences"] == {"seed": [0, 1], "select.fraction": [0.3, 0.5]}
    assert "did you mean colours@v" in command("subset", "get", "colors", settings=versioned_run).err


def test_a_diff_in_small_tables_is_the_same(versioned_run, command, monkeypatch):
    monkeypatch.setattr("clipsieve.io.large_tables.ROWS_PER_TABLE", 5)
    for fraction in (0.1, 0.9):
        version(versioned_run | {"select.fraction": fraction})
    outputs = []
    for rows in (65536, 3):
        monkeypatch.setattr("clipsieve.io.large_tables.ROWS_PER_TABLE", rows)
        monkeypatch.setattr("clipsieve.features.uids.FEWEST_AT_ONCE", rows)
        options = ("diff", "colours@v2", "colours@v1", "--uids")
        outputs.append([command("subset", *options, *more, settings=versioned_run).out for more in ([], ["--json"])])
    assert outputs[0] == outputs[1]
    pairs = json.loads(outputs[0][1])["pairs"]
    assert len(pairs) > 20 and f"and {len(pairs) - 20} more" in outputs[0][0]
    assert all(pair["caption"] and pair["origin"] and pair["reason"] for pair in pairs)

    # A colleague may only read the workdir.
    subsets, make, access = Path(versioned_run["workdir"], "subsets").resolve(), os.mkdir, os.access

    def mkdir(path, *more, **options):
        assert Path(path).parent != subsets
        make(path, *more, **options)

    monkeypatch.setattr(os, "mkdir", mkdir)
    monkeypatch.setattr(os, "access", lambda path, *more, **options: path != subsets and access(path, *more, **options))
    assert command("subset", *options, settings=versioned_run).out == outputs[0][0]


def test_export_writes_exactly_the_subset_or_nothing(versioned_run, command, tmp_path):
    import webdataset

    pairs = [(f"fig.{number}/a b", *pair[1:]) for number, pair in enumerate(toy.colour_pairs(60))]
    toy.write_shards(tmp_path / "pool", pairs)
    version(versioned_run)
    uids = selected(versioned_run)["uid"].to_pylist()
    here = {"version.repository": "repository"}

    assert command("subset", "export", "colours", "-o", "shards", "--pairs-per-shard", 7, settings=here).status == 0
    shards = open_pool(Source(path="shards"), "pool")
    read = [(pair.uid, pair.image, pair.caption) for shard in shards for pair in shard.read()]
    assert sorted(read) == sorted(pair for pair in pairs if pair[0] in uids)
    assert json.loads(Path("shards/sizes.json").read_text()) == {"00000.tar": 7, "00001.tar": 7, "00002.tar": 4}
    assert len(list(webdataset.WebDataset("shards/{00000..00002}.tar", shardshuffle=False).decode("pil"))) == 18
    assert "exists already" in command("subset", "export", "colours", "-o", "shards", settings=here).err

    toy.write_shards(tmp_path / "pool", [(uid, image, "new" if uid == uids[0] else text) for uid, image, text in pairs])
    changed = command("subset", "export", "colours", "-o", "partial", settings=here)
    assert changed.status == 2 and f"1 of the subset's 18 pairs, such as {uids[0]}" in changed.err
    assert not Path("partial").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"version.repository": "pool"}, "clipsieve init"),
        ({"version.repository": "repository/typo"}, "clipsieve init"),
        ({"version.remote": "store"}, "did you mean storage"),
        ({"version.git_remote": "origin"}, "no git remote origin"),
        ({"version.name": "../up"}, "letters and digits"),
    ],
)
def test_a_mistake_is_named_before_any_work(versioned_run, mistake, message):
    with pytest.raises(UserError, match=message):
        clipsieve.run(versioned_run | mistake)
    assert not Path("work/artifacts/embed").exists()


def decide(settings, decisions):
    with editing_decisions("decisions.csv") as saved:
        saved.update(decisions)
    return settings | {"select.decisions": "decisions.csv"}


def diff(command, settings, *options):
    return command("subset", "diff", "colours@v1", "colours@v2", *options, settings=settings).out


def test_a_version_holds_its_decisions_and_the_diff_explains_them(versioned_run, command, tmp_path):
    version(versioned_run)
    pairs = {pair["uid"]: pair for pair in clipsieve.pairs(versioned_run).to_pylist()}
    dropped, corrected, *_ = before = selected(versioned_run)["uid"].to_pylist()
    kept = min(set(pairs) - set(before), key=lambda uid: pairs[uid]["score"] or 0)
    decisions = {
        kept: Decision("keep"),
        dropped: Decision("drop", "", "ann", "SECRET note"),
        "SECRET": Decision("drop"),
    }
    settings = decide(versioned_run, decisions | {corrected: Decision("caption", "SECRET caption")})
    assert version(settings).summary["pool"] == version(versioned_run).summary["pool"]

    found = {pair["reason"]: pair for pair in json.loads(diff(command, settings, "--json"))["pairs"]}
    expected = {"kept_by_decision": kept, "dropped_by_decision": dropped, "caption_corrected": corrected}
    assert {reason: pair["uid"] for reason, pair in found.items()} == expected | {"replacement": ANY}
    assert all(pair["origin"] == pairs[pair["uid"]]["origin"] for pair in found.values())
    printed = diff(command, settings)
    assert "2 added, 1 removed, 1 edited" in printed and "note 'SECRET note'" in printed
    assert f"{pairs[corrected]['caption']!r} -> 'SECRET caption'" in printed

    elsewhere = versioned_run | {"workdir": "elsewhere"}
    assert {pair["reason"] for pair in json.loads(diff(command, elsewhere, "--json"))["pairs"]} == set(found)
    command("subset", "get", "colours@v2", "-o", "got", settings=elsewhere)
    shared = pq.read_table("got/decisions.parquet")
    assert set(shared["uid"].to_pylist()) == {kept, dropped, corrected} and "SECRET" not in str(shared.to_pylist())

    assert "set select.decisions" in command("subset", "export", "colours@v2", settings=elsewhere).err
    assert command("subset", "export", "colours@v2", "-o", "a", settings=decide(elsewhere, {})).status == 0
    decide(settings, {corrected: Decision("caption", "changed since")})
    assert command("subset", "export", "colours@v2", "-o", "b", settings=settings).status == 0
    for folder in "ab":
        assert {pair.uid: pair.caption for pair in pools.read(folder)[0]}[corrected] == "SECRET caption"


def test_a_version_whose_uids_are_hashed_is_extended(versioned_run, command, tmp_path):
    pairs = [(f"smith/{number}.png", *pair[1:]) for number, pair in enumerate(toy.colour_pairs(90))]
    version(settings := versioned_run | {"pool.path": toy.write_shards(tmp_path / "small", pairs[:60])})
    gone, *earlier = selected(settings)["uid"].to_pylist()
    grown = toy.write_shards(tmp_path / "grown", [pair for pair in pairs if pair[0] != gone])
    version(settings := settings | {"pool.path": grown, "select.extend": "colours@v1", "seed": 1})
    assert selected(settings)["uid"].to_pylist()[:17] == earlier

    (removed,) = [pair for pair in json.loads(diff(command, settings, "--json"))["pairs"] if pair["change"] != "added"]
    assert removed["reason"] == "left_the_pool" and "small" in removed["origin"]
    for name in ("colours", "colours@v9"):
        assert command("run", settings=settings | {"select.extend": name}).status == 2

import json

import pytest

import clipsieve
import pools

PAIRS = pools.samples(12)


@pytest.mark.parametrize("write", pools.FORMATS)
def test_every_format_is_counted(tmp_path, command, write):
    found = json.loads(command("inspect", write(tmp_path / "pool", PAIRS), "--json").out)
    assert (found["items"], found["problems"], found["image_pixels"]["median"]) == (12, {}, "40×36")
    assert {it["caption"] for it in found["examples"]} <= {caption for _, caption in PAIRS}
    assert not (tmp_path / "work").exists()


def test_problems_are_named_and_captions_cannot_drive_the_terminal(command):
    table = "uid,image,text\n1,0.png,\x1b[2Ja\n1,0.png,b\n2,gone.png,c\n3,cut.png,d\n"
    pools.write_files("pool", {"0.png": PAIRS[0][0], "cut.png": PAIRS[0][0][:99], "a.csv": table})
    done = command("inspect", "pool")
    for line in ("image is missing: 1 of 4", "unreadable image: 1 of 4, such as 'cut.png'", "one uid for different"):
        assert line in done.out
    assert "\x1b" not in done.out


def test_the_list_leads_from_a_uid_to_the_file(tmp_path, command):
    path = pools.caption_files(tmp_path / "pool", PAIRS[:2])
    rows = [json.loads(line) for line in command("inspect", path, "--list").out.splitlines()]
    assert {it["uid"]: it["name"] for it in rows} == {
        it.uid: f"fig.{n}.PNG" for n, it in enumerate(pools.read(path)[0])
    }


@pytest.mark.parametrize(("reading", "share"), [("cut", 0.25), ("mean", 0)])
def test_a_measured_estimate_counts_the_cut_captions_that_a_run_does(reading, share, tmp_path, image_run, command):
    image_run = image_run | {"embed.long_captions": reading}
    path = pools.caption_files(tmp_path / "long", [*PAIRS[:9], *((image, "long " * 40) for image, _ in PAIRS[9:])])
    estimate = json.loads(command("inspect", path, "--measure", "--json", settings=image_run).out)["estimate"]
    embed = clipsieve.run(image_run | {"pool.path": str(path)}, until="embed")["embed"]
    assert estimate["cut_captions"] == embed.summary["pool"]["cut_captions"] / 12 == share


def test_the_whole_run_is_estimated_and_a_wider_scope_takes_longer(image_run, command):
    def training_seconds(changes):
        result = command("inspect", image_run["pool.path"], "--json", settings=image_run | changes)
        return json.loads(result.out)["estimate"]["training_seconds"]

    default = training_seconds({})
    assert 0 < training_seconds({"train.scope": "heads"}) < default < training_seconds({"train.scope": "full"})
    assert default < training_seconds({"train.epochs": 30})
    assert "to train" in command("inspect", image_run["pool.path"], settings=image_run).out


def test_stored_embeddings_are_estimated_alike_whether_or_not_the_settings_name_them(stored_run, command):
    def training_seconds(changes):
        result = command("inspect", stored_run["pool.path"], "--json", settings=stored_run | changes)
        return json.loads(result.out)["estimate"]["training_seconds"]

    untrained = {"train.target": False}
    assert training_seconds(untrained | {"pool.path": None}) == training_seconds(untrained | {"train.scope": "heads"})


def test_a_missing_target_does_not_hide_the_pool(image_run, command):
    result = command("inspect", image_run["pool.path"], settings=image_run | {"target.path": "nowhere"})
    assert result.status == 0
    assert "to train" in result.out

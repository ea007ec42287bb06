import json
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from clipsieve.evaluation import results
from clipsieve.io.images import decode_image
from clipsieve.readers import catalog
from clipsieve.readers.benchmarks.benchmark import checked_examples
from clipsieve.readers.benchmarks.named import find_benchmark, named_benchmarks
from clipsieve.readers.catalog import entries_named
from clipsieve.settings.load import settings_from
from evaluation.published_files import write_published


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return write_published(entries_named(["medical", "general"]), tmp_path_factory.mktemp("downloads"))


def score(command, downloads, *names):
    status, output, _ = command("score", "--json", **{"evaluate.benchmarks": names, "evaluate.downloads": downloads})
    assert status == 0
    return json.loads(output)


def test_list_gives_both_suites_without_torch():
    code = "import sys; from clipsieve.cli import main; main(['benchmarks', 'list', '--json']); sys.exit('torch' in sys.modules)"  # fmt: skip # noqa: E501
    listed = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert Counter(it["suite"] for it in listed) == {"medical": 17, "general": 38}
    assert len({it["name"] for it in listed}) == 55
    assert all(it["licence"] and it["page"] for it in listed)
    assert all(it["group"] and it["templates"] for it in listed if it["suite"] == "medical")


def test_all_55_are_measured_by_their_own_metrics(command, downloads):
    found = score(command, downloads, "medical", "general")
    assert Counter(it["metric"] for it in found["benchmarks"].values()) == {
        **{"acc1": 27 + 13, "mean_per_class_recall": 4 + 2, "mean_auc": 2, "mean_recall_at_1": 2},
        **{"jaccard_10_12": 1, "macro_f1": 1, "worst_region_acc1": 1, "worst_group_acc1": 1, "worst_group_acc5": 1},
    }
    value = {name: it["base"]["value"] for name, it in found["benchmarks"].items()}
    general, medical = found["suites"]["general"], found["suites"]["medical"]
    assert general["base"]["value"] == pytest.approx(np.mean([value[it.name] for it in catalog.suite("general")]))
    assert {name: len(it["benchmarks"]) for name, it in general["groups"].items()} == {
        "VTAB": 13,
        "ImageNet shifts": 6,
        "retrieval": 3,
    }
    eyes = [value[name] for name in ("diabetic_retinopathy", "octmnist", "retinamnist")]
    assert medical["groups"]["ophthalmology"]["base"]["value"] == pytest.approx(np.mean(eyes))
    assert [len(it["benchmarks"]) for it in found["means"].values()] == [17, 35, 3]
    assert medical["label"] == "part of medical suite (17 of 17, 14 not of the published size)"


def test_a_mean_has_the_suites_name_only_when_nothing_is_missing(command, tmp_path, monkeypatch):
    small = [replace(it, size=8) for it in catalog.suite("medical")[:3]]
    whole = catalog.suite
    for module in (catalog, results):
        monkeypatch.setattr(module, "suite", lambda name: small if name == "medical" else whole(name))
    downloads = write_published(small, tmp_path / "downloads")
    assert score(command, downloads, "medical")["suites"]["medical"]["label"] == "medical suite (all 3)"

    (tmp_path / "downloads" / small[0].folder / "test" / "1.tar").unlink()
    status, output, errors = command("score", **{"evaluate.benchmarks": "medical", "evaluate.downloads": downloads})
    assert status == 0 and "diabetic_retinopathy will be left out" in errors
    assert "part of medical suite (2 of 3)" in output and "missing: diabetic_retinopathy" in output


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("chestxray14", [[], [0, 13], [12], [0]]),
        ("lc25000", [[0], [1], [2], [3], [4]]),
        ("amyloid_caa", [[1], [0], [0], [0]]),
        ("amyloid_diffuse", [[0], [1], [0], [0]]),
        ("pollen", [[0], [1]]),
    ],
)
def test_labels_are_read_from_the_published_layout(downloads, name, answers):
    benchmark = find_benchmark(settings_from({"evaluate.downloads": downloads}), name)
    assert [it.labels for it in checked_examples(benchmark, "test")] == answers


@pytest.mark.parametrize("name", ["pcam", "diabetic_retinopathy"])
def test_the_suites_wording_comes_before_that_of_a_copy_on_the_hub(downloads, name):
    settings, entry = settings_from({"evaluate.downloads": downloads}), catalog.catalog()[name]
    benchmark = find_benchmark(settings, name)
    assert (benchmark.classes, benchmark.templates) == (entry.classes, entry.templates)
    assert find_benchmark(settings, "vtab/pcam").templates == ["a {c} patch"]


def test_captions_cues_and_groups_are_read(downloads):
    settings = settings_from({"evaluate.downloads": downloads})
    coco, puzzles, fmow = (
        checked_examples(find_benchmark(settings, name), "test")
        for name in ("retrieval/mscoco_2014_5k_test_image_text_retrieval", "misc/winogavil", "wilds/fmow")
    )
    assert (coco[0].locator, coco[0].captions) == ("images_test/7.jpg", ['a "7", large', "thing 7"])
    assert Counter(it.captions[0] for it in puzzles) == {"An apple": 5, "A pear": 10, "An orange": 12}
    assert [bool(it.labels) for it in puzzles[:5]] == [False, True, True, True, False]
    assert [it.group for it in fmow] == [0, 1, 2, 0, 1, 2, 0, 1]


def test_nothing_fetched_or_a_wrong_name_is_one_clear_line(command):
    assert "run `clipsieve benchmarks fetch medical`" in command("score", **{"evaluate.benchmarks": "medical"})[2]
    assert command("fetch", "retinamist")[::2] == (
        2,
        "clipsieve: there is no benchmark or suite retinamist; did you mean retinamnist?\n",
    )


def test_the_real_medmnist_files_load_and_verify(shared_data, command, tmp_path):
    found = named_benchmarks(settings_from({"evaluate.path": shared_data / "formats"}))
    assert [(it.name, len(it.classes), len(checked_examples(it, "test"))) for it in found] == [
        ("breastmnist", 2, 156),
        ("retinamnist", 5, 400),
    ]
    published = np.load(shared_data / "formats" / "retinamnist.npz")
    assert np.array_equal(decode_image(next(found[1].test.images(["399"]))), published["test_images"][399])
    for name in ("breastmnist", "retinamnist"):
        (tmp_path / name).mkdir()
        shutil.copy(shared_data / "formats" / f"{name}.npz", tmp_path / name)
    status, output, _ = command(
        "verify", "breastmnist", "retinamnist", **{"evaluate.downloads": ".", "evaluate.medmnist_side": 28}
    )
    assert status == 0 and "retinamnist: 400 test examples; checksums right: 1" in output

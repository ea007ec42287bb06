"""The user's own benchmarks, in every layout."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toy
from clipsieve.errors import UserError
from clipsieve.evaluation.examples import fetch_test_images
from clipsieve.readers.benchmarks.benchmark import checked_examples
from clipsieve.readers.benchmarks.named import benchmark_shards, named_benchmarks
from clipsieve.stages.evaluate import score_alone
from clipsieve.stages.job import DEFINITIONS
from evaluation.published_files import image, labelled, npy, write_npz, write_webdataset

COLOURS = list(toy.COLOURS)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def answers(job):
    """The one benchmark's task, and each image's classes or captions."""
    (benchmark,) = named_benchmarks(job.settings)
    examples = checked_examples(benchmark, "test")
    files = fetch_test_images(job.store, benchmark, range(len(examples)))
    said = [[*it.captions, *(benchmark.classes[label] for label in it.labels)] for it in examples]
    return benchmark.task, dict(zip(files, said, strict=True))


IMAGES = {f"images/{number}.png": image(number) for number in range(3)}
CLEAN = "classification", {image(0): ["dark red"], image(1): ["green"], image(2): ["dark red"]}


@pytest.mark.parametrize(
    "files",
    [
        {"Dark_Red/0.png": image(0), "green/1.PNG": image(1), "Dark_Red/p7/2.png": image(2), "green/.DS_Store": ""},
        {"Test/dark red/0.png": image(0), "Test/green/1.png": image(1), "Test/dark red/2.png": image(2)}
        | {"train/green/3.png": image(3)},
        {
            "0/0.png": image(0),
            "1/1.png": image(1),
            "0/2.png": image(2),
            "classnames.txt": "\ufeffdark red\r\ngreen\r\n\r\n",
        },
        IMAGES | {"labels.csv": "image,label\nimages/0.png,dark red\nimages/1.png,green\nimages/2.png,dark red\n"},
        IMAGES | {"a.csv": "My set\n\nFile Name;Class\n0;Dark Red\n;\n1; GREEN\n2;dark_red\n2;dark_red\n"},
        IMAGES
        | {"test.tsv": "image\tlabel\n0.png\t1.0\n1.png\t0.0\n2.png\t1.0\n", "classnames.txt": "green\ndark red\n"}
        | {"train.tsv": "image\tlabel\n0.png\t0\n"},
        IMAGES
        | {"images/3.png": image(3)}
        | {"all.csv": "image,label,split\n0,dark red,test\n3,green,Train\n1,green,TEST\n2,dark red,test\n"},
        {f"test/{name}": it for name, it in IMAGES.items()}
        | {"test/metadata.csv": "file_name,label\n0,dark red\n1,green\n2,dark red\n"}
        | {"train/metadata.csv": "file_name,label\n3.png,green\n", "train/3.png": image(3)},
    ],
)
def test_folders_and_tables_as_people_save_them(job_on, tmp_path, files):
    assert answers(job_on(write(tmp_path / "mine", files))) == CLEAN


@pytest.mark.parametrize("inside", ["", "test/"])
def test_a_class_may_be_called_train(job_on, tmp_path, inside):
    folder = write(tmp_path / "mine", {f"{inside}train/0.png": image(0), f"{inside}bus/1.png": image(1)})
    assert answers(job_on(folder))[1] == {image(0): ["train"], image(1): ["bus"]}


def test_a_parquet_table_that_holds_its_images(job_on, tmp_path):
    rows = [{"image": {"bytes": file, "path": "x.png"}, "label": label} for file, (label,) in CLEAN[1].items()]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "mine.parquet")
    job = job_on(tmp_path / "mine.parquet")
    assert answers(job) == CLEAN
    assert fetch_test_images(job.store, *named_benchmarks(job.settings), [2, 0, 2]) == [image(2), image(0), image(2)]


def test_tables_of_several_labels_and_of_captions(job_on, tmp_path):
    several = write(tmp_path / "a", IMAGES | {"test.csv": "image,labels\n0,b | a\n1,No Finding\n2,b\n"})
    assert answers(job_on(several)) == ("multilabel", {image(0): ["a", "b"], image(1): [], image(2): ["b"]})
    captions = write(tmp_path / "b", IMAGES | {"test.csv": "image,caption\n0,one\n1,two\n0,three\n"})
    assert answers(job_on(captions)) == ("retrieval", {image(0): ["one", "three"], image(1): ["two"]})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "does not exist"),
        ({"notes.md": ""}, "is not a benchmark"),
        ({"red/p1/0.png": image(0), "green/p2/1.png": image(1)}, "images in test/CLASS/"),
        ({"red/0.png": image(0), "green/1.png": image(1), "2.png": image(2)}, "2.png is in no class's folder"),
        ({"train/red/0.png": image(0), "val/green/1.png": image(1)}, "train/red is not a benchmark"),
        ({"test/a/0.png": image(0), "Testing/b/1.png": image(1)}, "name the same split"),
        (IMAGES, "only the class 'images'"),
        (IMAGES | {"a.csv": "image,grade\n0,a\n"}, "no label or caption column"),
        (IMAGES | {"a.csv": "image,label\n0,1\n1,2\n"}, "name them in classnames.txt"),
        (IMAGES | {"a.csv": "image,label\n0,a\n1,b\n7,a\n"}, "`image` in row 3 of .* names no image"),
        (IMAGES | {"a.csv": "image,label\n0,a\n1,b\n2,\n"}, "row 3 of .* has no label"),
        (IMAGES | {"a.csv": "image,label,split\n0,a,held out\n"}, "`split` in row 1 of .* names no split"),
        (IMAGES | {"a.csv": "image,label\n0,gren\n", "classnames.txt": "red\ngreen"}, "did you mean green"),
    ],
)
def test_what_cannot_be_a_benchmark_is_named(job_on, tmp_path, files, message):
    job = job_on(write(tmp_path / "mine", files))
    with pytest.raises(UserError, match=message):
        DEFINITIONS["evaluate"].check(job)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test/nshards.txt": "3"}, "2.tar is missing"),
        ({"test/nshards.txt": "1"}, "1.tar is beyond"),
        ({"test/1.tar": "no tar" * 200}, "1.tar"),
        ({"classnames.txt": "red\ngreen\nblue\n"}, "has a label beyond the 3 class names"),
        ({"classnames.txt": ""}, "no class names"),
        ({"zeroshot_classification_templates.txt": "a {} patch"}, "mark the class name"),
        ({"dataset_type.txt": "retrieval"}, "has no .txt member"),
    ],
)
def test_a_faulty_webdataset_is_refused_before_any_model_loads(job_on, tmp_path, files, message):
    job = job_on(write(write_webdataset(tmp_path / "mine", labelled(range(4)), COLOURS), files))
    with pytest.raises(UserError, match=message):
        DEFINITIONS["evaluate"].check(job)


def test_general_sets_are_known_by_name_or_by_the_settings(job_on, tmp_path):
    for name in ("CIFAR-100", "flickr8k", "wds_vtab-pets_test", "pcam", "skin", "toys", "cars"):
        write_webdataset(tmp_path / "sets" / name, labelled(range(4)), COLOURS)
    found = named_benchmarks(
        job_on(tmp_path / "sets", **{"evaluate.general": ["toys"], "evaluate.domain": "cars"}).settings
    )
    assert {it.name for it in found if it.kind == "domain"} == {"pcam", "skin", "cars"}
    assert {it.name: it.metric for it in found if it.metric != "acc1"} == {
        "wds_vtab-pets_test": "mean_per_class_recall"
    }
    with pytest.raises(UserError, match="did you mean toys"):
        named_benchmarks(job_on(tmp_path / "sets", **{"evaluate.general": ["toy"]}).settings)


def test_a_sets_own_template_is_used_and_an_edit_is_noticed(job_on, tmp_path):
    folder = write_webdataset(tmp_path / "unheard_of", labelled(range(4)), COLOURS, ["{c}, {as it were}"])
    before = job_on(folder)
    assert named_benchmarks(before.settings)[0].prompts()[0] == "red, {as it were}"
    assert score_alone(before)["benchmarks"]["unheard_of"]["templates"] == ["{c}, {as it were}"]
    identity = before.own_key("evaluate")

    after = job_on(write(folder, {"zeroshot_classification_templates.txt": "so {c}"}))
    assert after.own_key("evaluate") != identity
    score_alone(after)
    stored = {kind: len(list(after.store.path(f"benchmark_{kind}", "").iterdir())) for kind in ("images", "texts")}
    assert stored == {"images": 1, "texts": 2}


@pytest.mark.parametrize("classes", [["a", "b", "c", "", "e", "f"], ["a", "missile", "c", "missile", "e", "f"]])
def test_a_blank_or_repeated_class_name_keeps_its_place(job_on, tmp_path, classes):
    job = job_on(write_webdataset(tmp_path / "mine", labelled(range(6)), classes))
    assert answers(job)[1] == {image(number): [name] for number, name in enumerate(classes)}
    assert score_alone(job)["benchmarks"]["mine"]["classes"] == classes


@pytest.mark.parametrize("layout", ["npz", "webdataset"])
def test_several_labels_get_an_auc_each_and_the_undefined_one_is_named(command, tmp_path, layout):
    labels, classes = np.random.default_rng(0).random((24, 14)) < 0.3, [f"sign {it}" for it in range(14)]
    labels[0], labels[1], labels[:, 5] = False, True, False
    if layout == "npz":
        write(write_npz(tmp_path / "chest" / "chest.npz", labels).parent, {"classnames.txt": "\n".join(classes)})
    else:
        write_webdataset(tmp_path / "chest", [{"npy": npy(it * 1.0)} for it in labels], classes, task="multilabel")
    found = json.loads(command("score", "--json", **{"evaluate.path": "chest"})[1])["benchmarks"]["chest"]
    areas = found["auc_by_label"]["base"]
    assert (found["metric"], found["examples"], found["undefined_labels"]) == ("mean_auc", 24, ["sign 5"])
    assert areas.pop(5) is None and found["base"]["value"] == pytest.approx(np.mean(areas))
    assert "chest has no AUC for sign 5" in command("score", **{"evaluate.path": "chest"})[1]


def test_a_column_of_labels_is_the_same_as_a_row_of_them(job_on, tmp_path):
    labels = np.arange(12) % 5
    files = (
        write_npz(tmp_path / "a/retinamnist.npz", labels),
        write_npz(tmp_path / "b/retinamnist.npz", labels[:, None]),
    )
    flat, column = (score_alone(job_on(it))["benchmarks"]["retinamnist"] for it in files)
    assert flat["task"] == "classification" and flat["metrics"] == column["metrics"]


def test_an_unreadable_test_image_stops_the_run(command, tmp_path):
    write(tmp_path / "mine", {"red/0.png": image(0), "green/1.png": image(1)[:60]})
    status, _, errors = command("score", **{"evaluate.path": "mine"})
    assert status == 2 and "green/1.png of mine cannot be read" in errors


def test_a_validation_split_gives_captioned_pairs_and_a_test_split_never(job_on, tmp_path):
    folder = write_webdataset(tmp_path / "mine", labelled(range(4)), COLOURS)
    write_webdataset(folder, labelled([3, 2, 1, 0, 0]), COLOURS, ["a {c} patch", "so {c}"], split="val")
    settings = job_on(folder).settings
    (shard,) = benchmark_shards(settings, "mine/val")
    pairs = list(shard.read())
    assert [it.caption for it in pairs] == ["a yellow patch", "so blue", "a green patch", "so red", "a red patch"]
    assert shard.count() == 5 and shard.fetch([pairs[4].locator, pairs[0].locator]) == [image(4), image(0)]
    for wanted, message in {"mine/test": "test split", "mine/train": "no train split", "octmnist/val": "fetch"}.items():
        with pytest.raises(UserError, match=message):
            benchmark_shards(settings, wanted)

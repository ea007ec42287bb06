import json

import pytest
import timm
import torch

import toy
from clipsieve.studies.prototypes.student import Backbone, train_student
from clipsieve.studies.prototypes.trials import TrialResult, as_table
from pretend_gpu import pretend_gpu


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return f"local-dir:{folder}"


@pytest.fixture
def retrieval_run(nearest_run, tmp_path):
    """One test image of each colour, and a pool with one caption for each."""
    members = []
    for number, colour in enumerate(toy.COLOURS):
        members += [(f"s{number}.png", toy.colour_image(colour, 500 + number))]
        members += [(f"s{number}.txt", f"a {colour} patch".encode())]
    toy.write_tar(tmp_path / "colours" / "test" / "0.tar", members)
    (tmp_path / "colours" / "test" / "nshards.txt").write_text("1\n")
    (tmp_path / "colours" / "dataset_type.txt").write_text("retrieval\n")
    pairs = [(uid, image, f"a {caption.split()[1]} patch") for uid, image, caption in toy.colour_pairs(60)]
    pool = toy.write_shards(tmp_path / "plain", pairs)
    return nearest_run | {"pool.path": pool, "evaluate.path": str(tmp_path / "colours"), "synthesize.drop": 0}


def test_each_method_is_trained_and_scored_for_each_seed(retrieval_run, tiny_backbone, command):
    options = "--backbone", tiny_backbone, "--pairs", "24", "--seeds", "2", "--steps", "30", "--json"
    results = json.loads(command("prototypes", *options, settings=retrieval_run).out)
    assert [result["method"] for result in results] == ["random", "herding", "k-center", "nearest"]
    for result in results:
        assert (result["benchmark"], result["pairs"], len(result["recalls"])) == ("colours", 24, 6)
        first, second = result["recalls"]["image_recall_at_1"]
        assert (first + second) / 2 >= 75  # chance is 25


def test_without_a_retrieval_benchmark_it_says_so(nearest_run, command):
    result = command("prototypes", settings=nearest_run)
    assert result.status == 2 and "no retrieval benchmark" in result.err


@pytest.mark.parametrize("train_backbone", [False, True])
def test_the_backbone_learns_only_when_asked_and_only_in_a_copy(tiny_backbone, train_backbone):
    backbone, images = Backbone.load(tiny_backbone, "fp32"), [image for _, image, _ in toy.colour_pairs(8)]
    before = backbone.copy().features(images)
    student = train_student(backbone, images, torch.eye(4).repeat(2, 1), steps=3, seed=0, train_backbone=train_backbone)
    assert backbone.copy().features(images).equal(before)
    assert student.backbone.features(images).equal(before) != train_backbone


@pytest.mark.parametrize("train_backbone", [False, True])
def test_a_pretend_gpu_trains_the_cpus_student(tiny_backbone, train_backbone):
    def heads():
        backbone, images = Backbone.load(tiny_backbone, "fp32"), [image for _, image, _ in toy.colour_pairs(8)]
        text = torch.eye(4).repeat(2, 1)
        return train_student(backbone, images, text, steps=2, seed=0, train_backbone=train_backbone).heads.flat()

    with pretend_gpu():
        on_gpu = heads()
    torch.testing.assert_close(on_gpu, heads())


def test_the_table_gives_the_mean_and_the_deviation():
    table = as_table([TrialResult("scans", 100, "random", {"image_recall_at_1": [1, 2, 3], "image_recall_at_5": [4]})])
    assert " ".join(table.splitlines()[-1].split()) == "| scans | 100 | random | 2.0 ± 1.0 | 4.0 |"

"""Training on machines that lack a compiler, or whose kernels have faults."""

import json
import subprocess
import sys

import pytest
import torch

import toy
from clipsieve import UserError
from clipsieve.models.convolutions import unstride_pointwise_convolutions
from clipsieve.training.towers import compiles

GPU = torch.device("cuda")


def test_compiling_turns_itself_on_only_where_there_is_a_compiler(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert not compiles(None, GPU, 10**7)
    (tmp_path / "gcc").touch(0o755)
    assert compiles(None, GPU, 10**7)
    assert not compiles(None, GPU, 1000)
    assert not compiles(False, GPU, 10**7)
    (tmp_path / "Python.h").unlink()
    assert not compiles(None, GPU, 10**7)


def test_compiling_on_request_names_the_missing_compiler(setup, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UserError, match=r"train\.compile is true, but torch\.compile needs no-such-compiler"):
        _ = setup({"train.compile": True}).learner


def test_skipping_pixels_equals_a_stride():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1, (2, 3)), torch.nn.Conv2d(4, 4, 1, 2, padding=1))
    pixels = torch.randn(2, 3, 9, 11)
    expected = network(pixels)
    for _ in range(2):
        unstride_pointwise_convolutions(network)
        torch.testing.assert_close(network(pixels), expected)


STUDENT = """
import timm, torch, toy
from clipsieve.studies.prototypes.student import Backbone, train_student
network = timm.create_model("fastvit_t8", num_classes=0, pretrained_cfg_overlay={"input_size": (3, 128, 128)})
images = [image for _, image, _ in toy.colour_pairs(4)]
train_student(Backbone(network, "fp32"), images, torch.eye(4), steps=2, seed=0, train_backbone=True)
"""


@pytest.mark.parametrize("trained", ["tower", "student"])
def test_fastvit_trains_on_a_cpu(settings, tmp_path, trained):
    """In a process of its own, which the fault kills."""
    program = f"import sys; sys.path += {sys.path!r}\n{STUDENT}"
    if trained == "tower":
        vision = {"image_size": 128, "timm_model_name": "fastvit_t8", "timm_pool": "avg", "timm_proj": None}
        model = toy.write_model(tmp_path / "fastvit", toy.MODELS["siglip"] | {"vision_cfg": vision})
        target = toy.write_shards(tmp_path / "few", toy.colour_pairs(4))
        values = settings | {"train.model.name": model, "target.path": target, "train.data": "target", "train.steps": 2}
        program = f"import clipsieve, json; clipsieve.run(json.loads({json.dumps(values)!r}), until='train')"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

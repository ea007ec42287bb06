import pytest
import torch

from clipsieve import UserError, hardware
from pretend_gpu import pretend_gpu


@pytest.fixture
def gpus(monkeypatch):
    def have(seen, asked):
        monkeypatch.setattr("torch.cuda.is_available", lambda: seen > 0)
        monkeypatch.setattr("torch.cuda.device_count", lambda: seen)
        monkeypatch.setattr("torch.cuda.get_device_name", lambda: "H100")
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
        monkeypatch.setenv("CLIPSIEVE_GPUS", asked)

    return have


@pytest.mark.parametrize(("seen", "asked", "line"), [(0, "", "the CPU"), (0, "0", "the CPU"), (2, "2", "2 x H100")])
def test_the_device_is_logged(gpus, logged, seen, asked, line):
    gpus(seen, asked)
    hardware.announce_device("embed")
    assert f"embed: on {line}" in logged.text


def test_a_gpu_that_was_asked_for_and_is_not_seen_is_an_error(gpus):
    gpus(0, "1")
    with pytest.raises(UserError, match=r"train asked for a GPU.*driver's version.*LD_LIBRARY_PATH"):
        hardware.announce_device("train")


def test_a_card_that_torch_was_not_built_for_is_an_error():
    with pretend_gpu("V100"), pytest.raises(UserError, match=r"V100 has compute capability 7.0.*needs 7.5"):
        hardware.announce_device("embed")


def test_tf32_is_off_while_a_stage_works_whatever_the_caller_chose(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with pretend_gpu(), hardware.fast_arithmetic():
        assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, False)
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (True, True)

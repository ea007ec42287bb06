import pytest

from clipsieve import UserError, hardware


@pytest.fixture
def gpus(monkeypatch):
    def have(seen, asked):
        monkeypatch.setattr("torch.cuda.is_available", lambda: seen > 0)
        monkeypatch.setattr("torch.cuda.device_count", lambda: seen)
        monkeypatch.setattr("torch.cuda.get_device_name", lambda: "H100")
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

from pathlib import Path

import pytest

from clipsieve import UserError
from clipsieve.settings import Settings
from clipsieve.settings.dump import MAIN_SETTINGS, as_params
from clipsieve.settings.load import flatten, load_settings, parse_overrides, read_params, setting_fields


def test_the_checkouts_params_file_is_the_defaults():
    """After changing a setting: `clipsieve settings -p /dev/null > params.yaml`."""
    file = Path(__file__).parents[2] / "params.yaml"
    assert file.read_text(encoding="utf-8") == as_params(Settings())
    assert load_settings(file) == Settings()


def test_overrides_win_over_the_params_file_of_the_current_folder():
    Path("params.yaml").write_text("seed: 3\nsketch:\n  ridge: 1e-6\n  dim: 8\nselect:\n")
    settings = load_settings(overrides=parse_overrides(["sketch.dim=16", "score.methods=[clip, kl]"]))
    assert (settings.seed, settings.sketch.ridge, settings.sketch.dim) == (3, 1e-6, 16)
    assert settings.score.methods == ("clip", "kl")


def test_an_unknown_key_in_the_file_suggests_the_nearest():
    Path("params.yaml").write_text("selct:\n  fraction: 0.2\n")
    with pytest.raises(UserError, match=r"selct\.fraction; did you mean select\.fraction"):
        load_settings()


def test_the_main_settings_and_the_changed_ones_are_shown_and_all_on_request(command):
    def shown(*options):
        Path("shown.yaml").write_text(command("settings", *options, settings={"sketch.ridge": 0.5}).out)
        assert load_settings("shown.yaml") == load_settings(overrides={"sketch.ridge": 0.5})
        return set(flatten(read_params(Path("shown.yaml"))))

    assert shown() == MAIN_SETTINGS | {"sketch.ridge"}
    assert shown("--all") == set(dict(setting_fields()))

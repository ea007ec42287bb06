import json
from fnmatch import fnmatch

import pytest

from clipsieve import UserError
from clipsieve.models.folders import CONFIG_FILE, WEIGHTS_FILE
from clipsieve.models.locate import locate_model
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Store

REVISION = "a" * 40
FILES = {
    CONFIG_FILE: json.dumps({"model_cfg": {"text_cfg": {"hf_tokenizer_name": "some/model"}}}),
    WEIGHTS_FILE: "weights",
    "tokenizer.json": "{}",
    "tokenizer_config.json": "{}",
}


@pytest.mark.parametrize(
    "cached", [[CONFIG_FILE, WEIGHTS_FILE], [WEIGHTS_FILE], [CONFIG_FILE, WEIGHTS_FILE, "tokenizer_config.json"], []]
)
def test_a_partial_hub_cache_is_completed_once_at_its_own_revision(cached, tmp_path, monkeypatch):
    folder, asked = tmp_path / "models--some--model" / "snapshots" / REVISION, []
    folder.mkdir(parents=True)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(REVISION)
    for name in cached:
        (folder / name).write_text(FILES[name])

    def download(repository, allow_patterns, revision=None):
        asked.append(revision)
        for name, text in FILES.items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (folder / name).write_text(text)
        return str(folder)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for _ in range(2):
        found = locate_model(Model(name="hf-hub:some/model"), Store(tmp_path))
        assert {file.name for file in found.iterdir()} == set(FILES)
    assert asked == ([REVISION] if cached else [None, REVISION])


def test_a_folder_without_its_tokenizer_is_refused(tmp_path):
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        (tmp_path / name).write_text(FILES[name])
    with pytest.raises(UserError, match="lacks its tokenizer's files"):
        locate_model(Model(name=f"local-dir:{tmp_path}"), Store(tmp_path))

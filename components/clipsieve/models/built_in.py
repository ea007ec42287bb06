"""Saves one of open_clip's built-in architectures, with its weights, as a self-contained folder."""

import json
from pathlib import Path

import open_clip
from safetensors.torch import save_model

from clipsieve.errors import UserError, suggestion
from clipsieve.models.folders import CONFIG_FILE, WEIGHTS_FILE


def save_built_in(name: str, pretrained: str, out: Path) -> None:
    name = name.replace("/", "-")
    if name not in open_clip.list_models():
        raise UserError(f"open_clip has no model {name}; {suggestion(name, open_clip.list_models())}")
    tags = open_clip.list_pretrained_tags_by_model(name)
    tag = open_clip.get_pretrained_cfg(name, pretrained)
    if not tag and not Path(pretrained).is_file():
        raise UserError(f"model.pretrained {pretrained} is neither a file nor a tag of {name} ({', '.join(tags)})")

    config = open_clip.get_model_config(name)
    if tag.get("quick_gelu"):  # open_clip only warns, and then runs these weights with the wrong activation
        config["quick_gelu"] = True
    try:
        model = open_clip.create_model(name, pretrained, force_quick_gelu=config.get("quick_gelu", False))
    except RuntimeError as error:
        raise UserError(f"{name} could not load {pretrained} ({str(error)[:200]}); check model.pretrained") from None
    preprocess = open_clip.get_model_preprocess_cfg(model)
    if not tag and (published := [open_clip.get_pretrained_cfg(name, other) for other in tags]):
        # A bare weights file names no preprocessing. Take what all published weights of its architecture agree on.
        for key in ("mean", "std", "interpolation", "resize_mode"):
            if all(key in other and other[key] == published[0][key] for other in published):
                preprocess = preprocess | {key: published[0][key]}

    save_model(model, str(out / WEIGHTS_FILE))
    (out / CONFIG_FILE).write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}, indent=2))
    if config["text_cfg"].get("hf_tokenizer_name"):
        open_clip.get_tokenizer(name).save_pretrained(out)

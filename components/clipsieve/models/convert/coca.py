"""The contrastive towers of a CoCa model, without the decoder that writes captions."""

import json
from pathlib import Path

from safetensors.torch import save_file

from clipsieve.models.convert import Unconvertible
from clipsieve.models.convert.agreement import in_open_clip, require_agreement
from clipsieve.models.folders import CONFIG_FILE, WEIGHTS_FILE, copy_support_files, read_config
from clipsieve.models.split import load_open_clip


def save_contrastive_towers(folder: Path, out: Path) -> None:
    model, config = load_open_clip(folder), read_config(folder / CONFIG_FILE)
    if getattr(model, "attn_pool", None) is not None:
        raise Unconvertible("it is a CoCa that pools outside its timm image tower, which a CLIP cannot do")
    del config["model_cfg"]["multimodal_cfg"]
    for tower in ("vision_cfg", "text_cfg"):
        config["model_cfg"][tower]["output_tokens"] = False
    state = {name: value for name, value in model.state_dict().items() if not name.startswith("text_decoder.")}
    copy_support_files(folder, out)
    (out / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    save_file(state, out / WEIGHTS_FILE)
    require_agreement(in_open_clip(model, folder), in_open_clip(load_open_clip(out), out))

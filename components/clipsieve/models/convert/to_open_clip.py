"""An open_clip model alone, without the logs and the heads that a trained folder also holds."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_model

from clipsieve.models.card import OPEN_CLIP_USAGE
from clipsieve.models.convert.agreement import Runnable, in_open_clip
from clipsieve.models.folders import WEIGHTS_FILE, copy_support_files
from clipsieve.models.split import load_open_clip

USAGE = OPEN_CLIP_USAGE


def save(model: Any, folder: Path, out: Path) -> Runnable:
    copy_support_files(folder, out)
    save_model(model, str(out / WEIGHTS_FILE))
    return in_open_clip(load_open_clip(out), out)

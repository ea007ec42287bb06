"""Image preprocessing, between open_clip's `preprocess_cfg` and transformers' image processors."""

from pathlib import Path
from typing import Any

import numpy as np
import open_clip
from PIL import Image
from PIL.Image import Resampling
from transformers import CLIPImageProcessor, SiglipImageProcessor

from clipsieve.models.convert import Unconvertible

FILTERS = {"bicubic": Resampling.BICUBIC, "bilinear": Resampling.BILINEAR}


def import_preprocessing(processor: Any, side: int) -> dict[str, Any]:
    """What this leaves out, such as a crop that is smaller than the resized image, fails the check on samples."""
    height, width = processor(Image.new("RGB", (16, 8)), return_tensors="pt").pixel_values.shape[-2:]
    if (height, width) != (side, side):
        raise Unconvertible(f"its image processor gives {width} × {height} pixels, but its tower takes {side} × {side}")
    resample = Resampling(processor.resample)
    if resample not in FILTERS.values():
        raise Unconvertible(f"it resizes images with the filter {resample.name}, which open_clip lacks")
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    brightest = round(255 * processor.rescale_factor, 9) if processor.do_rescale else 255  # in open_clip it is 1
    return {
        "mean": (np.broadcast_to(mean, 3) / brightest).tolist(),
        "std": (np.broadcast_to(std, 3) / brightest).tolist(),
        "interpolation": resample.name.lower(),
        "resize_mode": "shortest" if processor.size.get("shortest_edge") else "squash",
    }


def export_preprocessing(model: Any, out: Path) -> None:
    config = open_clip.get_model_preprocess_cfg(model)
    height, width = np.broadcast_to(config["size"], 2).tolist()
    size = {"height": height, "width": width}
    resample = FILTERS.get(config["interpolation"], Resampling.BICUBIC)  # `random` is bicubic outside training
    shared: dict[str, Any] = {
        "image_mean": list(config["mean"]),
        "image_std": list(config["std"]),
        "resample": resample,
    }
    if config["resize_mode"] == "squash":
        SiglipImageProcessor(size=size, **shared).save_pretrained(out)
    else:
        CLIPImageProcessor(size={"shortest_edge": min(height, width)}, crop_size=size, **shared).save_pretrained(out)

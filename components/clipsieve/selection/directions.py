"""The sketch stage's output: all that the gradient scores need to know about the target."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipsieve.methods.heads import Heads

FILE = "sketch.safetensors"


@dataclass(frozen=True)
class TargetSketch:
    directions: dict[str, Heads]  # by the score whose alignment each one gives
    checkpoints: list[tuple[Heads, Heads]]  # for TracIn: heads, and the target's mean gradient there
    image_mean: Tensor
    text_mean: Tensor

    def save(self, out: Path) -> None:
        tensors = {name: direction.flat() for name, direction in self.directions.items()}
        if self.checkpoints:
            tensors["checkpoints"] = torch.stack([torch.stack([at.flat(), u.flat()]) for at, u in self.checkpoints])
        save_file(tensors | {"image_mean": self.image_mean, "text_mean": self.text_mean}, out / FILE)

    @staticmethod
    def load(folder: Path, like: Heads, device: torch.device) -> "TargetSketch":
        tensors = load_file(folder / FILE, device=str(device))
        means = tensors.pop("image_mean"), tensors.pop("text_mean")
        checkpoints = [(like.shaped(at), like.shaped(u)) for at, u in tensors.pop("checkpoints", ())]
        return TargetSketch({name: like.shaped(flat) for name, flat in tensors.items()}, checkpoints, *means)

"""The backbones in training: bf16 arithmetic on fp32 weights.

They stay in evaluation mode. With no dropout and fixed batch statistics, a micro-batch gives the same features in both
passes of gradient caching, whatever else is in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import open_clip
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.io.prefetch import map_ahead
from clipsieve.models.convolutions import unstride_pointwise_convolutions
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.split import SplitModel
from clipsieve.training.blocks import (
    IMAGE_STACKS,
    TEXT_STACKS,
    Allowance,
    Encode,
    FrozenBlocks,
    find_blocks,
    freeze_before,
)

# A CPU is a fifth faster on pieces whose temporaries stay in its cache.
CPU_IMAGES, CPU_CAPTIONS = 8, 24

Loaded = tuple[list[int], list[int], Tensor | None]  # the rows, those of them that were read, and their inputs


@dataclass(frozen=True)
class BackboneTower:
    read: Callable[[np.ndarray], Tensor]
    encode: Encode
    blocks: list[torch.nn.Module]
    blank: Tensor  # one input, on the device
    pools_by_input: bool  # a text tower looks at its tokens again after the blocks, so it always needs them
    dtype: torch.dtype
    micro_batch_size: int
    piece_size: int  # inputs in one call of the model
    frozen: FrozenBlocks | None = None

    def load(self, rows: np.ndarray) -> Loaded:
        remembered = self.frozen if self.frozen and not self.pools_by_input else ()
        wanted = [row for row in rows.tolist() if row not in remembered]
        inputs = self.read(np.array(wanted)) if wanted else None
        if inputs is not None and self.blank.is_cuda:
            with torch.cuda.device(self.blank.device):  # a new thread starts on the first GPU
                inputs = inputs.pin_memory()
        return rows.tolist(), wanted, inputs

    def __call__(self, loaded: Loaded) -> Tensor:
        rows, read_rows, on_host = loaded
        inputs = self.blank[:0] if on_host is None else on_host.to(self.blank.device, non_blocking=True)
        if self.frozen is None:
            return torch.cat([self._encode(piece) for piece in inputs.split(self.piece_size)])
        by_row, features = dict(zip(read_rows, inputs, strict=True)), []
        for start in range(0, len(rows), self.piece_size):
            piece = slice(start, start + self.piece_size)
            stand_in = inputs[piece] if self.pools_by_input else self.blank
            features.append(self.frozen.run(self._encode, rows[piece], by_row, stand_in))
        return torch.cat(features)

    def _encode(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.encode(inputs).float()


def backbone_towers(
    model: SplitModel,
    images: Callable[[np.ndarray], list[bytes]],
    captions: Callable[[np.ndarray], list[str]],
    device: torch.device,
    dtype: torch.dtype,
    micro_batch_size: int,
) -> tuple[BackboneTower, BackboneTower]:
    """Moves the backbone to `device`. `images` and `captions` fetch by row."""
    backbone, inputs = model.backbone.to(device, torch.float32), ModelInputs(model, dtype)
    if device.type == "cpu":
        unstride_pointwise_convolutions(backbone)
    for name in ("logit_scale", "logit_bias"):  # the learner has its own
        if getattr(backbone, name) is not None:
            getattr(backbone, name).requires_grad_(False)

    def read_images(rows: np.ndarray) -> Tensor:
        pictures = map_ahead(lambda file: np.asarray(inputs.picture(file)), images(rows), ahead=len(rows))
        return torch.from_numpy(np.stack(list(pictures)))

    size = open_clip.get_model_preprocess_cfg(backbone)["size"]
    image = BackboneTower(
        read=read_images,
        encode=lambda batch: backbone.encode_image(inputs.normalized(batch)),
        blocks=find_blocks(backbone, IMAGE_STACKS),
        blank=torch.zeros(1, *np.broadcast_to(size, 2), 3, dtype=torch.uint8, device=device),
        pools_by_input=False,
        dtype=dtype,
        micro_batch_size=micro_batch_size,
        piece_size=CPU_IMAGES if device.type == "cpu" else micro_batch_size,
    )
    text = replace(
        image,
        read=lambda rows: inputs.tokens(captions(rows)),
        encode=backbone.encode_text,
        blocks=find_blocks(backbone, TEXT_STACKS),
        blank=inputs.tokens(["a"]).to(device),
        pools_by_input=True,
        piece_size=CPU_CAPTIONS if device.type == "cpu" else micro_batch_size,
    )
    return image, text


def last_blocks_only(tower: BackboneTower, model: SplitModel, count: int, allowance: Allowance) -> BackboneTower:
    """Freeze all before the tower's last `count` blocks."""
    if not tower.blocks:
        raise UserError("train.scope=last_blocks does not know this architecture's blocks; use full or heads")
    frozen, learning = tower.blocks[:-count], tower.blocks[-count:]
    freeze_before(learning[0], model.backbone, tower.encode, tower.blank)
    remembered = FrozenBlocks(frozen, learning[0], tower.dtype, allowance) if frozen else None
    return replace(tower, blocks=learning, frozen=remembered)

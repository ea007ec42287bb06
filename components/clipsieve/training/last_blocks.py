"""The scope `last_blocks`: each tower's last blocks learn, with all after them. The frozen ones run only once."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from clipsieve.errors import UserError
from clipsieve.hardware import send
from clipsieve.training.learner import Learner, Tower
from clipsieve.training.phase import Phase
from clipsieve.training.towers import BackboneTower, Encode, backbone_learner, backbone_towers

BLOCKS = 2

Loaded = tuple[list[int], list[int], Tensor]  # the rows, those of them that were read, and their inputs


class _BlockReached(Exception):
    """Ends a forward pass early."""


@dataclass
class CacheBudget:
    bytes_left: float


def build_learner(phase: Phase) -> Learner:
    count, budget = phase.settings.blocks or BLOCKS, CacheBudget(phase.settings.cache_gb * 1e9)
    towers: list[Tower] = []
    learning_blocks = []
    for tower in backbone_towers(phase):
        if not tower.blocks:
            raise UserError("train.scope=last_blocks does not know this architecture's blocks; use full or heads")
        learning = tower.blocks[-count:]
        freeze_before(learning[0], phase.model.backbone, tower)
        has_windows = tower.pools_by_input and phase.long_captions == "mean"  # several outputs a row, not one
        towers.append(CachingTower(tower, count, budget) if count < len(tower.blocks) and not has_windows else tower)
        learning_blocks += learning
    return backbone_learner(phase, towers, learning_blocks)


class CachingTower:
    """Remembers what a tower's frozen blocks gave for each row, until the budget is spent."""

    def __init__(self, tower: BackboneTower, count: int, budget: CacheBudget) -> None:
        """The last `count` blocks learn."""
        self._tower, self._budget, self._piece_size = tower, budget, tower.piece_size
        self._frozen, self._next_block = tower.blocks[:-count], tower.blocks[-count]
        self._cache: dict[int, Tensor] = {}
        self.micro_batch_size = tower.micro_batch_size

    def load(self, rows: np.ndarray) -> Loaded:
        wanted = [row for row in rows.tolist() if self._tower.pools_by_input or row not in self._cache]
        return rows.tolist(), wanted, self._tower.load(np.array(wanted)) if wanted else self._tower.blank[:0]

    def __call__(self, loaded: Loaded) -> Tensor:
        tower, (rows, read_rows, inputs) = self._tower, loaded
        inputs = send(inputs, tower.blank.device)
        by_row, features = dict(zip(read_rows, inputs, strict=True)), []
        for start in range(0, len(rows), self._piece_size):
            piece = slice(start, start + self._piece_size)
            stand_in = inputs[piece] if tower.pools_by_input else tower.blank
            features.append(self._run_from(rows[piece], self._frozen_output(rows[piece], by_row), stand_in))
        return torch.cat(features)

    @torch.no_grad()
    def _frozen_output(self, rows: list[int], inputs: dict[int, Tensor]) -> Tensor:
        """`inputs` has the rows that are not remembered."""
        tower, computed = self._tower, {}
        if new := [row for row in rows if row not in self._cache]:
            pieces = torch.stack([inputs[row] for row in new]).split(tower.piece_size)
            outputs = torch.cat([_input_of(self._next_block, tower.autocast_encode, piece) for piece in pieces])
            outputs = outputs.to(tower.dtype)  # whether it is kept or not, so that the budget changes no result
            computed = dict(zip(new, outputs, strict=True))
            if outputs.nbytes <= self._budget.bytes_left:
                self._budget.bytes_left -= outputs.nbytes
                self._cache.update(zip(new, outputs.cpu(), strict=True))
        known = [computed[row] if row in computed else self._cache[row].to(tower.blank.device) for row in rows]
        return torch.stack(known).float()

    def _run_from(self, rows: list[int], frozen_output: Tensor, stand_in: Tensor) -> Tensor:
        """The tower's features. `stand_in` goes through its stem, and the frozen blocks then ignore it."""
        for block in self._frozen:
            block.forward = lambda *_, **__: frozen_output
        try:
            return self._tower.autocast_encode(stand_in)
        finally:
            for block in self._frozen:
                del block.forward


def freeze_before(block: nn.Module, model: nn.Module, tower: BackboneTower) -> None:
    """Freeze all that feeds `block`. Autograd knows what that is, whatever the architecture calls it."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        gradients = torch.autograd.grad(_input_of(block, tower.encode, tower.blank).sum(), learning, allow_unused=True)
    for parameter, gradient in zip(learning, gradients, strict=True):
        parameter.requires_grad_(gradient is None)


def _input_of(block: nn.Module, encode: Encode, inputs: Tensor) -> Tensor:
    """Run a tower as far as `block`."""
    seen = []

    def stop(_block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen.append(arguments[0])
        raise _BlockReached

    with block.register_forward_pre_hook(stop), suppress(_BlockReached):
        encode(inputs)
    return seen[0]

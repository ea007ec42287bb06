"""The blocks of a tower: which of them learn, and how to run the frozen ones only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# Where open_clip's towers keep their stack of blocks.
IMAGE_STACKS = ("visual.transformer.resblocks", "visual.trunk.blocks", "visual.trunk.stages", "visual.layer4")
TEXT_STACKS = ("transformer.resblocks", "text.transformer.resblocks", "text.transformer.encoder.layer")

Encode = Callable[[Tensor], Tensor]


class _Reached(Exception):
    """Ends a forward pass early."""


@dataclass
class Allowance:
    bytes_left: float


def find_blocks(model: nn.Module, stacks: Sequence[str]) -> list[nn.Module]:
    modules = dict(model.named_modules())
    return next((list(modules[name].children()) for name in stacks if name in modules), [])


def freeze_before(block: nn.Module, model: nn.Module, encode: Encode, example: Tensor) -> None:
    """Freeze all that feeds `block`. Autograd knows what that is, whatever the architecture calls it."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        gradients = torch.autograd.grad(input_of(block, encode, example).sum(), learning, allow_unused=True)
    for parameter, gradient in zip(learning, gradients, strict=True):
        parameter.requires_grad_(gradient is None)


def input_of(block: nn.Module, encode: Encode, inputs: Tensor) -> Tensor:
    """Run a tower as far as `block`."""
    seen = []

    def stop(_block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen.append(arguments[0])
        raise _Reached

    with block.register_forward_pre_hook(stop), suppress(_Reached):
        encode(inputs)
    return seen[0]


class FrozenBlocks:
    """Remembers what the frozen blocks gave for each row, until the allowance is spent."""

    def __init__(
        self, frozen: list[nn.Module], next_block: nn.Module, dtype: torch.dtype, allowance: Allowance
    ) -> None:
        self._frozen, self._next_block, self._dtype, self._allowance = frozen, next_block, dtype, allowance
        self._outputs: dict[int, Tensor] = {}

    def __contains__(self, row: int) -> bool:
        return row in self._outputs

    def run(self, encode: Encode, rows: list[int], inputs: dict[int, Tensor], stand_in: Tensor) -> Tensor:
        """The tower's features. `inputs` has the rows that are not remembered; `stand_in` goes through its stem."""
        computed = {}
        if new := [row for row in rows if row not in self]:
            with torch.no_grad():  # rounded whether it is kept or not, so that the allowance changes no result
                outputs = input_of(self._next_block, encode, torch.stack([inputs[row] for row in new])).to(self._dtype)
            computed = dict(zip(new, outputs, strict=True))
            if outputs.nbytes <= self._allowance.bytes_left:
                self._allowance.bytes_left -= outputs.nbytes
                self._outputs.update(zip(new, outputs.cpu(), strict=True))
        known = [computed[row] if row in computed else self._outputs[row].to(stand_in.device) for row in rows]
        with self._giving(torch.stack(known).float()):
            return encode(stand_in)

    @contextmanager
    def _giving(self, output: Tensor) -> Iterator[None]:
        for block in self._frozen:
            block.forward = lambda *_, **__: output
        try:
            yield
        finally:
            for block in self._frozen:
                del block.forward

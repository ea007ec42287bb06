"""Against forgetting, after training: each layer keeps what it learnt only where the domain's images use it.

A linear layer's change Δ is replaced by the one that is nearest to Δ on the domain's inputs and to nothing on far
images' inputs, by least squares: Δ D (D + F)⁻¹, where D and F are the second moments of those inputs. So directions
that only the domain uses keep all of it, and those that only far images use lose all of it. A mix scales both alike.

I: a layer's inputs, and a 1 for its bias; O: its outputs; T: tokens.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TOKEN_STRIDE = 3  # neighbouring tokens are much alike
RIDGE = 0.05  # as a share of the mean square input; it lets a direction that neither sample shows keep its change
SHARED = 0.5  # what is kept of a change that both kinds of image use alike, such as a norm's

Moments = dict[tuple[Tensor, ...], Tensor]  # by a layer's weight, and its bias if that is a parameter


class _SummingInputs(TorchFunctionMode):
    """Hooks would miss the attention of CLIP and EVA, which apply their matrices without calling a module."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: Moments = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            self._add(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _add(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        if (matrix := _learning_parameter(weight)) is None:
            return
        offsets = None if bias is None else _learning_parameter(bias)
        layer = (matrix, offsets) if offsets is not None and len(offsets) == len(matrix) else (matrix,)
        inputs = input[:, ::TOKEN_STRIDE] if input.ndim == 3 else input
        inputs_TI = F.pad(inputs.flatten(0, -2).float(), (0, 1), value=1.0)
        with torch.autocast(inputs_TI.device.type, enabled=False):
            self.sums[layer] = self.sums.get(layer, 0) + inputs_TI.T @ inputs_TI


def _learning_parameter(rows: Tensor) -> Tensor | None:
    """The one that these are the rows of: open_clip cuts a single matrix into those of queries, keys and values."""
    whole = rows if rows._base is None else rows._base
    learns = isinstance(whole, nn.Parameter) and whole.requires_grad
    return whole if learns and whole.stride() == rows.stride() else None


@torch.no_grad()
def input_moments(run: Callable[[], object]) -> Moments:
    """For each linear layer that learns, and that `run` applies."""
    with torch.compiler.set_stance("force_eager"), _SummingInputs() as seen:  # compiled blocks would hide their layers
        run()
    return {layer: total.div_(float(total[-1, -1])) for layer, total in seen.sums.items()}


def confine(changes: dict[Tensor, Tensor], domain: Moments, far: Moments) -> None:
    """Cut each parameter's change to what is kept of it. In place, for a large tower's changes take gigabytes."""
    for parameter in changes.keys() - chain(*domain):
        changes[parameter] *= SHARED
    for layer, domain_II in domain.items():
        change_OI = torch.column_stack([changes[parameter] for parameter in layer])
        width = change_OI.shape[1]
        kept_OI = _least_squares(change_OI, domain_II[:width, :width], far[layer][:width, :width])
        for parameter, columns in zip(layer, kept_OI.split(layer[0].shape[1], 1), strict=True):
            changes[parameter].copy_(columns.view_as(parameter))


def _least_squares(change_OI: Tensor, domain_II: Tensor, far_II: Tensor) -> Tensor:
    domain_II = domain_II.diagonal_scatter(domain_II.diagonal() + RIDGE * domain_II.diagonal().mean())
    wanted_IO = domain_II @ change_OI.to(domain_II.device).T
    return torch.cholesky_solve(wanted_IO, torch.linalg.cholesky(domain_II + far_II)).T.cpu()

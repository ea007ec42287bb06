"""Against forgetting, after training: each layer keeps what it learnt only where the domain's images use it.

A linear layer's change Δ is replaced by the one that is nearest to Δ on the domain's inputs and to nothing on far
images' inputs, by least squares: Δ D (D + F)⁻¹, where D and F are the second moments of those inputs. So directions
that only the domain uses keep all of it, and those that only far images use lose all of it. A mix scales both alike.

I: a layer's inputs, and a 1 for its bias; O: its outputs; T: tokens.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKEN_STRIDE = 3  # neighbouring tokens are much alike
RIDGE = 0.05  # as a share of the mean square input; it lets a direction that neither sample shows keep its change
SHARED = 0.5  # what is kept of a change that both kinds of image use alike, such as a norm's

Moments = dict[nn.Linear, Tensor]


@torch.no_grad()
def input_moments(model: nn.Module, run: Callable[[], object]) -> Moments:
    """For each linear layer that learns, and that `run` calls."""
    sums: Moments = {}

    def add(layer: nn.Linear, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0][:, ::TOKEN_STRIDE] if arguments[0].ndim == 3 else arguments[0]
        inputs_TI = F.pad(inputs.flatten(0, -2).float(), (0, 1), value=1.0)
        with torch.autocast(inputs_TI.device.type, enabled=False):
            sums[layer] = sums.get(layer, 0) + inputs_TI.T @ inputs_TI

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # compiled blocks would ignore new hooks
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                hooks.enter_context(layer.register_forward_pre_hook(add))
        run()
    return {layer: total.div_(float(total[-1, -1])) for layer, total in sums.items()}


def confined(parameters: Sequence[Tensor], changes: Sequence[Tensor], domain: Moments, far: Moments) -> list[Tensor]:
    """What is kept of each parameter's change."""
    change_of = dict(zip(parameters, changes, strict=True))
    kept = {parameter: SHARED * change for parameter, change in change_of.items()}
    for layer, domain_II in domain.items():
        width = layer.in_features + (layer.bias is not None)
        own = [parameter for parameter in (layer.weight, layer.bias) if parameter is not None]
        change_OI = torch.column_stack([change_of[parameter] for parameter in own])
        kept_OI = _least_squares(change_OI, domain_II[:width, :width], far[layer][:width, :width])
        for parameter, columns in zip(own, kept_OI.split(layer.in_features, 1), strict=True):
            kept[parameter] = columns.view_as(parameter)
    return list(kept.values())


def _least_squares(change_OI: Tensor, domain_II: Tensor, far_II: Tensor) -> Tensor:
    domain_II = domain_II.diagonal_scatter(domain_II.diagonal() + RIDGE * domain_II.diagonal().mean())
    wanted_IO = domain_II @ change_OI.to(domain_II.device).T
    return torch.cholesky_solve(wanted_IO, torch.linalg.cholesky(domain_II + far_II)).T.cpu()

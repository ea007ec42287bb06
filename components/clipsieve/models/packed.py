"""Faster bf16 inference on a CPU, for any architecture, without a compiler."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GELU, GELUTanh, Mlp
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SHORT_SEQUENCE = 512


class PackedInference(TorchFunctionMode):
    """Inside this context, the frozen model's linear layers and attention take quicker routes to the same values."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._packed: dict[tuple[int, torch.Size], Tensor] = {}
        for module in model.modules():
            if isinstance(module, nn.Sequential | Mlp):  # their children run in order
                for linear, gelu in pairwise(module.children()):
                    if type(linear) is nn.Linear and isinstance(gelu, nn.GELU | GELU | GELUTanh):
                        self._fuse(linear, gelu)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            # A parameter, or rows of one: open_clip cuts a single matrix into those of queries, keys and values.
            weight = args[1]
            if isinstance(weight, nn.Parameter) or (isinstance(weight._base, nn.Parameter) and weight.is_contiguous()):
                return self._linear(*args)
        if func is F.scaled_dot_product_attention and len(args) == 3 and _is_plain(*args, **(kwargs or {})):
            return _plain_attention(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _fuse(self, linear: nn.Linear, gelu: nn.Module) -> None:
        """GELU is applied while the product is still in registers, which spares a pass over the widest tensor."""
        kind = "tanh" if isinstance(gelu, GELUTanh) else getattr(gelu, "approximate", "none")
        linear.forward = partial(self._linear, weight=linear.weight, bias=linear.bias, gelu=kind)  # type: ignore[method-assign]
        gelu.forward = nn.Identity().forward

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str = "") -> Tensor:
        """oneDNN lays a weight out in blocks for every product, unless it is handed one that is laid out already."""
        if (key := (weight.data_ptr(), weight.shape)) not in self._packed:
            self._packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight, x.numel() // x.shape[-1])
        result: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self._packed[key], bias, "gelu" if gelu else "none", [], gelu
        )
        return result


def _is_plain(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **rest: Any
) -> bool:
    is_additive = attn_mask is None or attn_mask.dtype == query.dtype
    return key.shape[-2] <= SHORT_SEQUENCE and is_additive and not any(rest.values())


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **_: Any
) -> Tensor:
    """On short sequences two batched products take half the time of the fused CPU kernel."""
    logits = query * (scale or query.shape[-1] ** -0.5) @ key.contiguous().mT
    return (logits if attn_mask is None else logits.add_(attn_mask)).softmax(-1) @ value

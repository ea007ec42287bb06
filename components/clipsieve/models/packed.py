"""Faster bf16 inference on a CPU, for any architecture, without a compiler."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SHORT_SEQUENCE = 512


class PackedInference(TorchFunctionMode):
    """Inside this context, a frozen model's linear layers and attention take quicker routes to the same values."""

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[nn.Parameter, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and isinstance(args[1], nn.Parameter):
            return self._linear(*args)
        if func is F.scaled_dot_product_attention and len(args) == 3:
            has_options = any(isinstance(value, Tensor) or value for value in (kwargs or {}).values())
            if not has_options and args[1].shape[-2] <= SHORT_SEQUENCE:
                return _plain_attention(*args)
        return func(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: nn.Parameter, bias: Tensor | None = None) -> Tensor:
        """oneDNN lays a weight out in blocks for every product, unless it is handed one that is laid out already."""
        if weight not in self._packed:
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, x.numel() // x.shape[-1])
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._packed[weight], bias, "none", [], "")
        return result


def _plain_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On short sequences two batched products take half the time of the fused CPU kernel."""
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value

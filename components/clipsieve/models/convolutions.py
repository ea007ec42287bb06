"""Keeps training on a CPU clear of a fault in oneDNN.

With channels last, its gradient of a strided 1 × 1 convolution over few channels, as in FastViT's stem, writes past a
buffer and kills the process (torch 2.14). Delete this file once the tests of FastViT pass without it.
"""

from functools import partial

from torch import Tensor, nn


def unstride_pointwise_convolutions(network: nn.Module) -> None:
    """Skipping pixels first, and convolving with a stride of 1, gives the same values from the same weights."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0)):
            if layer.stride != (1, 1):
                layer.register_forward_pre_hook(partial(_skip_pixels, layer.stride))
            layer.stride = 1, 1


def _skip_pixels(stride: tuple[int, ...], _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]

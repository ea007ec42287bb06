"""One transformer block as a graph for onnxruntime, with its four products in 8-bit integers.

Each token is rounded on a scale of its own, so a row's result depends on no other row.
"""

from dataclasses import dataclass
from typing import Any

import onnxruntime
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

# Without VNNI, a CPU adds two products of a byte and a weight in 16 bits, which larger weights would overflow.
LARGEST_WEIGHT = 63
CENTRED, MOSTLY_POSITIVE = 128, 16  # the byte that stands for zero: after smoothing, and after a GELU
FUSED = "com.microsoft"  # the domain of onnxruntime's own operators


@dataclass(frozen=True)
class Affine:
    """A linear layer, with a row of weights for each output, or a layer norm, with one weight for each."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Block:
    """x + project(attend(qkv(norm_1(x)))), and then x + narrow(activation(widen(norm_2(x))))."""

    norm_1: Affine
    qkv: Affine
    project: Affine
    norm_2: Affine
    widen: Affine
    narrow: Affine
    epsilon: float
    heads: int
    causal: bool
    activation: str  # one of onnxruntime's


def session_of(block: Block, is_first: bool) -> onnxruntime.InferenceSession:
    """From `tokens` to one output, both tokens × width. It computes in the caller's thread."""
    graph, first_axis = _Graph(), torch.tensor([0])

    def added_to(x: str, value: str, layer: Affine, zero: int) -> str:
        """An error in what the first block adds would grow through all the others."""
        return graph.add("Add", x, graph.in_float(value, layer) if is_first else graph.in_int8(value, layer, zero))

    qkv = graph.in_int8(graph.norm("tokens", block.norm_1, block.epsilon), block.qkv, CENTRED)
    graph.nodes.append(
        helper.make_node("Split", [graph.add("Unsqueeze", qkv, first_axis)], list("qkv"), axis=2, num_outputs=3)
    )
    attended = graph.add("MultiHeadAttention", *"qkv", domain=FUSED, num_heads=block.heads, unidirectional=block.causal)
    x = added_to("tokens", graph.add("Squeeze", attended, first_axis), block.project, CENTRED)
    wide = graph.in_int8(graph.norm(x, block.norm_2, block.epsilon), block.widen, CENTRED)
    x = added_to(x, graph.add(block.activation, wide, domain=FUSED), block.narrow, MOSTLY_POSITIVE)
    return graph.session("tokens", x, len(block.norm_1.weight))


class _Graph:
    """Values go by their names. A tensor in place of a name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: str | Tensor, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [result := f"value_{len(self.nodes)}"], **attributes))
        return result

    def norm(self, x: str, layer: Affine, epsilon: float) -> str:
        return self.add("LayerNormalization", x, layer.weight, layer.bias, epsilon=epsilon)

    def in_float(self, x: str, layer: Affine) -> str:
        return self.add("Gemm", x, layer.weight, layer.bias, transB=1)

    def in_int8(self, x: str, layer: Affine, zero: int) -> str:
        """Zero must fall on a byte exactly: most values after a GELU are near it, and their errors would add up."""
        tiny, last_axis = torch.tensor(1e-20), torch.tensor([1])
        above = self.add("Div", self.add("ReduceMax", x, last_axis), torch.tensor(255.0 - zero))
        below = self.add("Div", self.add("ReduceMin", x, last_axis), torch.tensor(-1.0 * zero))
        token_steps = self.add("Max", above, below, tiny)
        steps, zero_byte = self.add("Squeeze", token_steps, last_axis), torch.tensor(zero, dtype=torch.uint8)
        zeros = self.add("Expand", zero_byte, self.add("Shape", steps))
        rounded = self.add("QuantizeLinear", x, steps, zeros, axis=0)

        weight_steps = layer.weight.abs().amax(1).maximum(tiny) / LARGEST_WEIGHT
        weights = (layer.weight / weight_steps[:, None]).round_().to(torch.int8).T
        product = self.add(
            "MatMulIntegerToFloat", rounded, weights, torch.tensor(1.0), weight_steps, zero_byte, domain=FUSED
        )
        return self.add("Add", self.add("Mul", product, token_steps), layer.bias)

    def session(self, first: str, last: str, width: int) -> onnxruntime.InferenceSession:
        given, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["L", width]) for name in (first, last))
        graph = helper.make_graph(self.nodes, "block", [given], [result], self._constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
        model.opset_import.append(helper.make_opsetid(FUSED, 1))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def _constant(self, value: Tensor) -> str:
        self._constants.append(numpy_helper.from_array(value.contiguous().numpy(), f"constant_{len(self._constants)}"))
        return self._constants[-1].name

"""A copy of a model that rounds differently on each run: its spread is the model's sensitivity.

It is made with onnx alone, so that a fault of the converter cannot excuse itself.
"""

from collections.abc import Mapping
from itertools import count
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import NodeProto, TensorProto
from onnx.helper import make_node, make_opsetid, make_tensor_value_info

from ort_convert.errors import UnsupportedModelError, one_line
from ort_convert.operators.traits import Trait, op_types_with

# The size of the noise, relative to the value that it is put on.
LAST_BITS: dict[int, float] = {
    TensorProto.FLOAT: 2**-21,
    TensorProto.DOUBLE: 2**-21,  # Fusions keep their factors in float32 attributes.
    TensorProto.FLOAT16: 2**-10,
}
BEFORE_QUANTISING = 2**-8  # Up to a step: fusions round biases, and merge quantisers.
BEFORE_DYNAMIC_QUANTISING = 2**-14  # Enough to tip every value that float rounding could.
OF_THE_PEAK = 2**-8  # What rounding a row to int8 does.
WIDE = (TensorProto.INT16, TensorProto.UINT16)
ON_INPUTS = 2**-20
MOST_INFERRED_FROM = 4096  # Elements. Shapes, axes and the like have fewer.

# Many releases have no kernel for later versions of the random operators. A model of a later opset
# reads its noise from a further input. Its length is prime, so that no two rows get the same.
LAST_OPSET_THAT_DRAWS = 21
NOISE, NOISE_LENGTH = "ort_convert/jitter/noise", 65521

ROUNDING = op_types_with(Trait.ROUNDS)
ROUNDING_IN_FLOAT16 = op_types_with(Trait.ROUNDS_IN_FLOAT16)


def jittered(data: bytes) -> bytes:
    try:
        model = onnx.load_model_from_string(data)
        weights = _take_weights(model.graph)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model)
    except Exception as error:  # Its errors have no base class of their own.
        raise UnsupportedModelError(f"onnx cannot type the model: {one_line(error)}.") from None
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if not opset:  # The runtime would assume its newest.
        opset = 17
        model.opset_import.append(make_opsetid("", opset))
    _Jitter(opset).rewrite(model.graph)
    model.graph.input.append(make_tensor_value_info(NOISE, TensorProto.FLOAT, [NOISE_LENGTH]))
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in weights]
    del model.graph.initializer[:]
    model.graph.initializer.extend(kept)
    return b"".join([model.SerializeToString(), *weights.values()])  # A parser merges them.


def _take_weights(graph: onnx.GraphProto) -> dict[str, bytes]:
    """Each large weight as a model of its own, leaving only its type and shape in the graph.

    Copying them all in one call would take seconds, during which no signal is handled.
    """
    weights = {}
    for tensor in graph.initializer:
        if prod(tensor.dims) > MOST_INFERRED_FROM:
            alone = onnx.ModelProto()
            alone.graph.initializer.add().CopyFrom(tensor)
            weights[tensor.name] = alone.SerializeToString()
            tensor.CopyFrom(
                TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            )
    return weights


def with_noise(feeds: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The inputs of one run of the jittered model."""
    return {**feeds, NOISE: np.random.default_rng(seed).random(NOISE_LENGTH, np.float32)}


def nudged(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs with other last bits. Whole numbers stay, since they may be masks or indices."""
    random, moved = np.random.default_rng(0), dict(feeds)
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            factors = random.choice([1 - ON_INPUTS, 1 + ON_INPUTS], value.shape)
            with np.errstate(all="ignore"):
                moved[name] = np.where(value % 1, value * factors, value).astype(value.dtype)
    return moved


class _Jitter:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.numbers = count()
        self.elements: dict[str, int] = {}
        self.weights = {""}  # With all that is computed from them alone.
        self.dequantised: set[str] = set()  # From eight bits or fewer.

    def rewrite(self, graph: onnx.GraphProto) -> None:
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.elements[value.name] = value.type.tensor_type.elem_type
        self.elements |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        self.weights.update(tensor.name for tensor in graph.initializer)
        nodes = [made for node in graph.node for made in self._with_noise(node)]
        del graph.node[:]
        graph.node.extend(nodes)

    def _with_noise(self, node: NodeProto) -> list[NodeProto]:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            self.rewrite(body)
        operator, first = node.op_type, next(iter(node.input), "")
        if (operator == "DequantizeLinear" and self.elements.get(first) not in WIDE) or (
            operator == "Transpose" and first in self.dequantised
        ):
            self.dequantised.update(node.output)
        if self.weights.issuperset(node.input) and not bodies:
            self.weights.update(node.output)
            return [node]
        # Inference stops at the runtime's own operators, which nearly all work on floats.
        element = self.elements.get(first) or TensorProto.FLOAT
        if element not in LAST_BITS:
            return [node]
        bits, nodes = LAST_BITS[element], [node]
        # A mask may have made the scores the lowest float there is, which noise would overflow.
        before = bits if operator in ROUNDING and not operator.endswith("Softmax") else 0
        if operator == "QuantizeLinear":
            is_wide = self.elements.get(node.output[0]) in WIDE
            before = max(bits, BEFORE_QUANTISING / (256 if is_wide else 1))
        elif operator.startswith("DynamicQuantize") or operator == "MatMulNBits":
            before = max(bits, BEFORE_DYNAMIC_QUANTISING)
        if operator in ("MatMul", "Gemm") and self._has_quantised_weights_alone(node):
            node.input[0] = self._name()
            nodes[:0] = self._eight_bit_noise(first, node.input[0])
        elif before:
            node.input[0] = self._name()
            nodes[:0] = self._relative_noise(first, node.input[0], before)
        in_half = element == TensorProto.FLOAT16 and operator in ROUNDING_IN_FLOAT16
        if (in_half or operator in ROUNDING) and (result := next(iter(node.output), "")):
            node.output[0] = self._name()
            nodes += self._relative_noise(node.output[0], result, bits)
        return nodes

    def _has_quantised_weights_alone(self, product: NodeProto) -> bool:
        """The runtime fuses such a product into a kernel that rounds the other operand too."""
        left, right = product.input[:2]
        return right in self.dequantised and right in self.weights and left not in self.dequantised

    def _relative_noise(self, value: str, result: str, size: float) -> list[NodeProto]:
        noise = self._uniform(value, 1 - size, 1 + size)
        return [*noise, make_node("Mul", [value, *noise[-1].output], [result])]

    def _eight_bit_noise(self, value: str, result: str) -> list[NodeProto]:
        noise = self._uniform(value, -OF_THE_PEAK, OF_THE_PEAK)
        sizes, axes, peak, scaled = (self._name() for _ in range(4))
        peak_of_each_row = [make_node("ReduceMax", [sizes], [peak], axes=[-1])]
        if self.opset >= 18:
            peak_of_each_row = [
                make_node("Constant", [], [axes], value_ints=[-1]),
                make_node("ReduceMax", [sizes, axes], [peak]),
            ]
        return [
            *noise,
            make_node("Abs", [value], [sizes]),
            *peak_of_each_row,
            make_node("Mul", [peak, *noise[-1].output], [scaled]),
            make_node("Add", [value, scaled], [result]),
        ]

    def _uniform(self, like: str, low: float, high: float) -> list[NodeProto]:
        """The last node gives the noise."""
        # The runtime's generator starts alike for seeds that lie close together.
        seed = next(self.numbers) * 2654435761 % 2**24
        nodes: list[NodeProto] = []

        def add(operator: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(make_node(operator, inputs, [self._name()], **attributes))
            return nodes[-1].output[0]

        if self.opset <= LAST_OPSET_THAT_DRAWS:
            add("RandomUniformLike", like, low=low, high=high, seed=float(seed))
            return nodes
        start = add("Constant", value_ints=[seed % NOISE_LENGTH])
        end = add("Add", start, add("Size", like))
        length = add("Constant", value_ints=[NOISE_LENGTH])
        repeated = add("Tile", NOISE, add("Div", add("Add", end, length), length))
        shares = add("Reshape", add("Slice", repeated, start, end), add("Shape", like), allowzero=1)
        spread = add("Mul", shares, add("Constant", value_float=high - low))
        add("CastLike", add("Add", spread, add("Constant", value_float=low)), like)
        return nodes

    def _name(self) -> str:
        return f"ort_convert/jitter/{next(self.numbers)}"

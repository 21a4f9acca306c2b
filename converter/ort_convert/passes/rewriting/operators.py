"""The operators that a rewrite calls by name, so that the type check finds a misspelt one.

A test compares these names with the catalogue.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

Emit = Callable[..., str]  # From inputs by position and attributes by keyword to the first output.


class Operators:
    domain: ClassVar[str]
    emit: Callable[..., list[str]]  # `Emitter.emit`, through which each name below drafts a node.

    if not TYPE_CHECKING:

        def __getattr__(self, op_type):
            if not any(op_type in kind.__annotations__ for kind in type(self).__mro__[:-1]):
                raise AttributeError(op_type)
            label = f"{self.domain}.{op_type}" if self.domain else op_type
            return lambda *inputs, **attributes: self.emit(label, inputs, attributes)[0]


class StandardOperators(Operators):
    domain = ""

    Abs: Emit
    Add: Emit
    And: Emit
    AveragePool: Emit
    Cast: Emit
    Clip: Emit
    Concat: Emit
    ConstantOfShape: Emit
    Conv: Emit
    DequantizeLinear: Emit
    Div: Emit
    Equal: Emit
    Erf: Emit
    Exp: Emit
    Expand: Emit
    Flatten: Emit
    Floor: Emit
    Gather: Emit
    Gelu: Emit
    Gemm: Emit
    GlobalAveragePool: Emit
    Greater: Emit
    HardSigmoid: Emit
    Identity: Emit
    IsNaN: Emit
    LayerNormalization: Emit
    LeakyRelu: Emit
    Less: Emit
    MatMul: Emit
    MatMulInteger: Emit
    MaxPool: Emit
    Mod: Emit
    Mul: Emit
    NonZero: Emit
    Not: Emit
    Or: Emit
    Pad: Emit
    QLinearConv: Emit
    QLinearMatMul: Emit
    QuantizeLinear: Emit
    Range: Emit
    Reciprocal: Emit
    Relu: Emit
    Reshape: Emit
    Round: Emit
    STFT: Emit
    Shape: Emit
    Sigmoid: Emit
    Size: Emit
    Slice: Emit
    Softmax: Emit
    Softplus: Emit
    Sqrt: Emit
    Squeeze: Emit
    Sub: Emit
    Tanh: Emit
    ThresholdedRelu: Emit
    Tile: Emit
    Transpose: Emit
    Trilu: Emit
    Where: Emit


class RuntimeOperators(Operators):
    domain = "com.microsoft"

    BiasGelu: Emit
    DynamicQuantizeMatMul: Emit
    FastGelu: Emit
    FusedConv: Emit
    FusedGemm: Emit
    FusedMatMul: Emit
    Gelu: Emit
    MatMulIntegerToFloat: Emit
    MultiHeadAttention: Emit
    QuickGelu: Emit

    def __init__(self, emitter: Operators) -> None:
        self.emit = emitter.emit

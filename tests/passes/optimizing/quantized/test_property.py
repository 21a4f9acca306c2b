"""Drawn QDQ graphs stay within one step of their source, at each level and for each platform."""

from math import prod

import numpy as np
import pytest

from tests.passes.optimizing.quantized.support import S8, U8, Net, converted, operators
from tests.support import has, run

SETTINGS = [(level, platform) for level in ("cpu", "standard") for platform in (None, "arm")]
INEXACT = ["skip_wider_quantization"]  # Its step would grow in the groups behind it.

NEWEST_OPSET = 24 if has(onnx="1.19", onnxruntime="1.24") else 21


class Drawn(Net):
    """A chain of groups. Those that often round otherwise come last, or errors would add up."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.opset = min(self.pick(10, 11, 12, 13, 13, 17, 18, 19, 21, 23, 24), NEWEST_OPSET)
        self.sign, self.scale_shape = self.pick(U8, S8), self.pick((), (), (), (1,))
        self.domain = "com.microsoft" if self.chance(0.1) else ""
        shape = [self.pick(1, 2, 2, 2, 0), self.pick(1, 2, 4, 6)]
        shape += [self.pick(1, 4, 5, 7) for _ in range(self.pick(0, 1, 2, 2, 2, 3))]
        declared = ["N", *shape[1:]] if self.chance(0.4) else None
        x = self.ended(self.floats(*shape, declared=declared))
        self.earlier = []
        for left in reversed(range(self.pick(1, 2, 3, 4, 5))):
            self.is_last, self.shape = not left, self.shape_of(x)
            self.earlier.append((x, self.shape))
            if self.chance(0.1):
                self.output(x)
            x = self.in_branch(x) if self.is_last and self.chance(0.15) else self.group(x)
        self.output(x)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return self.rng.random() < share

    def shape_of(self, x):
        proto = self.model()
        proto.graph.output.add(name=x)
        return run(proto, **self.feeds)[-1].shape

    def ended(self, y, parameters=None):
        """Quantise and dequantise, in the ways that exporters do."""
        sign = self.pick(U8, S8) if self.chance(0.05) else self.sign
        zero = self.pick(None, None, None, 0, "" if sign == U8 else 128)
        self.latest = parameters or self.parameters(zero=zero, sign=sign)
        codes = self.quantize(y, self.latest)
        if not parameters and self.chance(0.08) and self.nodes[0].input[0] in self.feeds:
            self.output(codes, 1, sign)
        y = self.dequantize(codes, self.latest)
        return self.pair(y, self.latest) if self.chance(0.08) else y

    def in_branch(self, x):
        steps, parameters, seed = [], self.latest, self.rng.integers(1 << 30)
        outputs = len(self.outputs)

        def body():
            self.latest, self.rng = parameters, np.random.default_rng(seed)
            y = self.group(x if self.chance(0.5) else self.pair(x, parameters))
            steps.append(self.scales.get(y) or 0)
            return y

        y = self.branch(self.feed(np.array(self.chance(0.5))), body, body)
        self.scales[y] = max(steps)
        del self.outputs[outputs:], self.steps[outputs:]
        return y

    def group(self, x):
        kinds = [self.arithmetic, self.concat, self.where, self.activation, self.move, self.matmul]
        kinds += (
            [self.convolution] * 5 + [self.pool] * 2 if len(self.shape) > 2 else [self.gemm] * 3
        )
        kind = self.pick(*kinds, *[self.softmax] * self.is_last)
        parameters, y = self.latest, kind(x)
        if kind == self.softmax:
            return self.pair(
                y, scale=self.pick(1 / 256, 1 / 255, 0.0011, 0.013), zero=self.pick(0, 9)
            )
        if self.chance(0.1):
            y = self.op("Relu", y)
        elif self.chance(0.1) and self.opset > 10:
            y = self.op("Clip", y, self.constant(-1, "f"), self.constant(self.pick(1.5, 6), "f"))
        if self.is_last and self.chance(0.15) and kind in (self.matmul, self.move):
            return y
        return self.ended(y, parameters if kind == self.move and self.chance(0.7) else None)

    def drawn_weights(self, *shape, axis):
        is_per_channel = (self.opset >= 13 or self.domain) and self.chance(0.5)
        zeros = self.pick(0, 0, 0, 3, None)
        if is_per_channel and self.chance(0.15):
            zeros = self.rng.integers(-3, 4, shape[axis])
        axis = self.pick(axis, axis, axis, axis - len(shape)) if is_per_channel else None
        return self.weights(*shape, axis=axis, sign=self.pick(S8, S8, U8), zeros=zeros)

    def biases(self, x, w, size):
        if self.is_last and self.chance(0.3):
            return [self.constant(self.rng.standard_normal(size), "f")]
        factor = 1.5 if self.is_last and self.chance(0.2) else 1
        return [self.bias(x, w, size, factor)] if self.chance(0.7) else []

    def other(self):
        alike = [name for name, shape in self.earlier if shape == self.shape]
        if self.chance(0.5):
            return self.pick(*alike)
        shape = [self.pick(size, size, 1) for size in self.shape][self.pick(0, 0, 1, 9) :]
        return (
            self.input(*shape) if self.chance(0.5) else self.weights(*shape, sign=self.pick(U8, S8))
        )

    def window(self):
        kernel = [int(self.rng.integers(1, min(size, 3) + 1)) for size in self.shape[2:]]
        attributes = {"kernel_shape": kernel, "strides": [self.pick(1, 1, 2) for _ in kernel]}
        if self.chance(0.2):
            strides = list(map(min, kernel, attributes["strides"]))
            padding = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
            return attributes | {"auto_pad": padding, "strides": strides}
        return attributes | {"pads": [int(self.rng.integers(size)) for size in kernel * 2]}

    def convolution(self, x):
        channels, window = self.shape[1], self.window()
        group = self.pick(1, 1, channels)
        count = group * self.pick(1, 2) if group > 1 else self.pick(1, 4, 16)
        w = self.drawn_weights(count, channels // group, *window["kernel_shape"], axis=0)
        return self.op("Conv", x, w, *self.biases(x, w, count), group=group, **window)

    def pool(self, x):
        if self.chance(0.25):
            return self.op("GlobalAveragePool", x)
        window = self.window()
        if "pads" in window and window["strides"] <= window["kernel_shape"]:
            window["strides"] = list(map(min, window["kernel_shape"], window["strides"]))
            window["ceil_mode"] = self.pick(0, 1)
        if self.chance(0.4):
            return self.op("MaxPool", x, **window)
        if self.opset >= 19 and self.chance(0.5):
            window["dilations"] = [1] * len(window["strides"])
        return self.op("AveragePool", x, count_include_pad=self.pick(0, 1), **window)

    def matmul(self, x):
        shape = (self.shape[-1], self.pick(1, 3, 8))
        if self.chance(0.25):
            return self.op("MatMul", x, self.input(*shape, scale=0.0517, zero=128))
        return self.op("MatMul", x, self.drawn_weights(*shape, axis=1))

    def gemm(self, x):
        count, is_turned = self.pick(1, 3, 8), self.pick(0, 1)
        w = self.drawn_weights(*(self.shape[1], count)[:: 1 - 2 * is_turned], axis=1 - is_turned)
        biases = self.biases(x, w, count) or [self.bias(x, w, count)] * (self.opset < 11)
        return self.op("Gemm", x, w, *biases, transB=is_turned, alpha=self.pick(1.0, 1.0, 1.0, 0.7))

    def arithmetic(self, x):
        return self.op(self.pick("Add", "Mul"), *[x, self.other()][:: self.pick(1, -1)])

    def concat(self, x):
        others = [self.pick(x, self.input(*self.shape)) for _ in range(self.pick(0, 1, 1, 2))]
        return self.op("Concat", x, *others, axis=self.pick(0, 1, -1 if self.opset > 10 else 1))

    def where(self, x):
        condition = self.feed(np.asarray(self.rng.random(self.shape[self.pick(0, 1, 9) :]) < 0.5))
        return self.op("Where", condition, *[x, self.other()][:: self.pick(1, -1)])

    def activation(self, x):
        name = self.pick("Sigmoid", "LeakyRelu", "Tanh", "Relu", "Mul", "Identity")
        if name == "LeakyRelu":
            return self.op(name, x, alpha=self.pick(0.013, -0.31))
        return self.op(name, x, *[self.constant(self.pick(0.37, -0.7), "f")] * (name == "Mul"))

    def softmax(self, x):
        return self.op("Softmax", x, **self.pick({}, {"axis": 1}, {"axis": len(self.shape) - 1}))

    def move(self, x):
        rank, kind = len(self.shape), self.rng.integers(8)
        if kind == 0 and self.shape[0]:
            return self.op("Transpose", x, perm=self.rng.permutation(rank).tolist())
        if kind == 1:
            return self.op("Reshape", x, self.ints(0, prod(self.shape[1:])))
        if kind == 2:
            return self.op("Gather", x, self.ints(0, self.shape[1] - 1), axis=1)
        if kind == 3 and self.shape[1] % 2 == 0:
            count = {"num_outputs": 2} if self.opset >= 18 else {}
            return self.op("Split", x, count=2, axis=1, **count)[1]
        if kind in (4, 5) and self.shape[0]:
            factors = [1, 1, *(self.pick(1, 2, 1.5) for _ in self.shape[2:])]
            if self.opset < 11:
                return self.op("Resize", x, self.constant(factors, "f"))
            empty = self.constant([], "f")
            if kind == 4:
                return self.op("Resize", x, empty, self.constant(factors, "f"))
            sizes = self.ints(*np.multiply(self.shape, factors).astype(int))
            return self.op("Resize", x, empty, empty if self.opset < 13 else "", sizes)
        if kind == 6 and self.opset > 10 and self.shape[0]:
            pads = [self.pick(0, 1, 2) * (axis % rank > 0) for axis in range(2 * rank)]
            return self.op("Pad", x, self.ints(*pads), mode=self.pick("constant", "edge"))
        return self.op("Slice", x, self.ints(0), self.ints(3), self.ints(rank - 1))


@pytest.mark.parametrize(("level", "platform"), SETTINGS)
def test_drawn_graphs_stay_within_one_step(level, platform):
    first, seen = 1000 * SETTINGS.index((level, platform)), set()
    for seed in range(first, first + 20):
        data = converted(Drawn(seed), level, target_platform=platform, skip_rules=INEXACT)
        seen.update(operators(data))
    assert ("QLinearConv" in seen) == (level == "cpu")

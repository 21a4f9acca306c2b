"""Random programs that compute their shapes, run at sizes that include 0 and 1."""

import os
import random

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as state

import ort_convert
from tests.support import floats, has, model, session
from tests.target.shapes.claims import Claims, all_values

RUNTIME_ERRORS = (state.Fail, state.InvalidArgument, state.RuntimeException, state.InvalidGraph)
STEPS = [*["reshape", "slice", "window"] * 3, "join", "join", "pad", "grow", "other", "other"]
ENDS = [-(2**63), 2**63 - 1, 2**31 - 1]


class Program:
    """Every tensor has rank 3, and every number is an int64[1]."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.lines, self.tensors, self.weights = [], ["x", "y"], {}
        self.declared = [self.pick(["N", "N", "M", "?", 1, 2, 6]) for _ in range(6)]
        for _ in range(self.pick([1, 2, 3, 4])):
            self.tensors.append(self.step(self.tensors[-1]))

    def emit(self, operator, *inputs, outputs=1):
        names = [f"v{len(self.lines)}_{index}" for index in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {operator}({', '.join(inputs)})")
        return self.pick(names)

    def constant(self, values, dtype=np.int64):
        name = f"c{len(self.weights)}"
        self.weights[name] = np.asarray(values, dtype)
        return name

    def number(self, choices=(-2, -1, 0, 1, 2, 3), depth=2):
        kind = self.pick(["constant", "size", "size", "sum", "ratio", "choice"][: 2 + 2 * depth])
        if kind == "constant":
            return self.constant([self.pick(choices)])
        if kind == "size":
            shape = self.emit("Shape", self.pick(self.tensors))
            if self.pick([0, 0, 0, 1]):
                return self.emit("ReduceProd", shape)
            return self.emit("Gather", shape, self.constant([self.pick([0, 1, 2, -1])]))
        left = self.number(depth=depth - 1)
        if kind == "ratio":
            divide = self.pick(["Div", "Mod", "Mod<fmod = 1>"])
            return self.emit(divide, left, self.constant([self.pick([2, 3, -2])]))
        right = self.number(depth=depth - 1)
        if kind == "sum":
            return self.emit(self.pick(["Add", "Sub", "Mul", "Min", "Max"]), left, right)
        test = self.emit(self.pick(["Equal", "Less", "GreaterOrEqual"]), left, right)
        return self.emit("Where", test, left, self.number(depth=0))

    def numbers(self, count, choices, depth=1):
        return self.emit("Concat<axis = 0>", *(self.number(choices, depth) for _ in range(count)))

    def step(self, x):
        pick, emit, axis = self.pick, self.emit, self.pick([0, 1, 2, -1])
        kind = pick(STEPS)
        if kind == "reshape":
            order = self.constant(self.random.sample(range(3), 3))
            sizes = [emit("Gather", emit("Shape", x), order) for _ in range(pick([0, 1]))]
            target = sizes[0] if sizes else self.numbers(3, [-1, -1, 0, 1, 2], pick([0, 0, 1]))
            return emit(f"Reshape<allowzero = {pick([0, 0, 0, 1])}>", x, target)
        if kind == "slice":
            bounds = [self.number([-7, -2, -1, 0, 0, 1, 3, 7, *ENDS], pick([0, 2])) for _ in "ab"]
            step = self.constant([pick([1, 1, 2, 3, -1, -2])])
            return emit("Slice", x, *bounds, self.constant([axis]), step)
        if kind == "window":
            return self.window(x)
        if kind == "join":
            other = pick(self.tensors)
            return emit(pick(["Add", "MatMul", f"Concat<axis = {axis}>", "Max"]), x, other)
        if kind == "pad":
            return emit("Pad", x, self.numbers(2, [0, 1, 2]), "", self.constant([axis]))
        if kind == "grow":
            return emit(pick(["Expand", "Tile"]), x, self.numbers(3, [1, 1, 1, 0, 2], depth=0))
        return self.other(x, axis)

    def window(self, x):
        pick, kernel = self.pick, self.pick([1, 2, 3, 4])
        pads = f"pads = [{pick(range(kernel))}, {pick(range(kernel))}]"
        padding = pick([pads, pads, 'auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"'])
        options = f"strides = [{pick([1, 2, 3])}], dilations = [{pick([1, 1, 2])}], {padding}"
        operator = pick(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
        if "Pool" in operator:
            options += f", kernel_shape = [{kernel}], ceil_mode = {pick([0, 1])}"
            return self.emit(f"{operator}<{options}>", x)
        one_channel = self.emit("ReduceSum", x, self.constant([1]))
        weights = self.constant(np.ones((1, 1, kernel)), np.float32)
        return self.emit(f"{operator}<{options}>", one_channel, weights)

    def other(self, x, axis):
        pick, emit, kind = self.pick, self.emit, self.pick(range(5))
        if kind == 0:
            return emit(f"Split<axis = {axis}, num_outputs = 2>", x, outputs=2)
        if kind == 1:
            scales = self.constant([1, 1, pick([0.5, 0.7, 2, 3])], np.float32)
            return emit("Resize", x, "", scales)
        if kind == 2:
            return emit(pick(["ReduceMax", "ReduceMean"]), x, self.constant([axis]))
        if kind == 3:
            flat = emit(f"Flatten<axis = {axis}>", x)
            return emit("Unsqueeze", flat, self.constant([pick([0, 1, -1])]))
        ends = [emit("Squeeze", self.number()) for _ in "ab"]
        steps = emit("Cast<to = 1>", emit("Range", *ends, self.constant(pick([1, 2, -1]))))
        return emit("Unsqueeze", steps, self.constant([0, 1]))

    def model(self):
        sizes = list(map(str, self.declared))
        inputs = f"float[{', '.join(sizes[:3])}] x, float[{', '.join(sizes[3:])}] y"
        body = "\n".join([*self.lines, f"z = Neg({self.tensors[-1]})"])
        return model(f"g ({inputs}) => (float[?, ?, ?] z) {{ {body} }}", 19, 9, **self.weights)

    def feeds(self):
        pool = self.random.sample([0, 1, 1, 2, 3, 4, 5, 6], self.pick([1, 2, 4]))
        sizes = [size if isinstance(size, int) else self.pick(pool) for size in self.declared]
        return {"x": floats(*sizes[:3]), "y": floats(*sizes[3:])}


def joins_unequal_shapes(proto, values):
    """The standard forbids it and the kernel lets empty inputs pass; onnx's sizes are then off."""
    for node in proto.graph.node:
        if node.op_type == "Concat" and all(name in values for name in node.input):
            shapes = {tuple(np.delete(values[n].shape, node.attribute[0].i)) for n in node.input}
            if len(shapes) > 1:
                return True
    return False


def count_checked_runs(seed):
    program = Program(seed)
    proto = program.model()
    try:
        source = session(proto)
    except RUNTIME_ERRORS:
        return 0
    claims, refreshed = Claims(proto), Claims(proto)
    refreshed.shapes.refresh(refreshed.graph)
    exposing, ours = claims.exposing_session(), session(ort_convert.dumps(proto, optimize=None))
    count = 0
    for _ in range(12):
        feeds = program.feeds()
        try:
            values = all_values(exposing, feeds)
            (expected,) = source.run(None, feeds)
        except RUNTIME_ERRORS:
            continue
        if joins_unequal_shapes(proto, values):
            continue
        if not has(onnxruntime="1.32") and not all(value.size for value in values.values()):
            continue  # Older reductions and products give empty tensors a wrong shape.
        claims.assert_hold_for(values)
        refreshed.assert_hold_for(values)
        assert ours.run(None, feeds)[0].shape == expected.shape
        count += 1
    return count


def test_no_run_contradicts_what_is_inferred():
    seeds = range(int(os.environ.get("EXAMPLES", "80")))
    assert sum(map(count_checked_runs, seeds)) > 3 * len(seeds)

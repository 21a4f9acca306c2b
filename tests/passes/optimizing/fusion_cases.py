"""Rows for the tables of the fusing rules: a graph in short form, and what must become of it."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from tests.passes.optimizing.support import optimized
from tests.support import floats, model, needs_opset

NUMBER = re.compile(r"\$(-?(?:inf|[\d.]+(?:e-?\d+)?))")
DTYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "int32": np.int32}


class Case(NamedTuple):
    """In `body`, `$3` is a scalar constant. A weight that is given as a shape is random."""

    body: str
    inputs: str = "x[N,3,8]"
    weights: dict = {}  # noqa: RUF012  # Never changed.
    outputs: str = "y"
    element: str = "float"
    opset: int = 17
    level: str = "cpu"
    release: str | None = None
    sizes: tuple = (2, 1, 0)  # Each is tried for every symbolic size.
    values: object = None  # Changes the random inputs.
    provider: str | None = None
    in_branch: bool = False
    keeps_float16: bool = False
    tolerance: float = 1e-5

    def but(self, *edits, **changes):
        """With pairs of old and new text in the body, and other fields or weights."""
        body = self.body
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in body
            body = body.replace(old, new)
        weights = {name: changes.pop(name) for name in list(changes) if name not in self._fields}
        return self._replace(body=body, weights=self.weights | weights, **changes)

    def declared(self):
        return re.findall(r"(\w+)\[(.*?)\]", self.inputs)

    def model(self):
        dtype, element = DTYPES[self.element], self.element
        weights = {
            name: floats(*value, seed=seed).astype(dtype) if isinstance(value, tuple) else value
            for seed, (name, value) in enumerate(self.weights.items())
            if re.search(rf"\b{name}\b", self.body)
        }

        def constant(match):
            weights[name := f"number{len(weights)}"] = dtype(float(match[1]))
            return name

        body = NUMBER.sub(constant, self.body)
        inputs = [f"{element}{f'[{dims}]' if dims else ''} {x}" for x, dims in self.declared()]
        if self.in_branch:
            inputs.append("bool choice")
            body = f"""z = If(choice) <then_branch = yes () => ({element}[] y) {{ {body} }},
                else_branch = no () => ({element}[] same) {{ same = Identity(x) }}>"""
        names = ["z"] if self.in_branch else self.outputs.split()
        outputs = ", ".join(
            name.replace(":", "[] ") if ":" in name else f"{element}[] {name}" for name in names
        )
        ir = max(8, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)]))
        text = f"g ({', '.join(inputs)}) => ({outputs}) {{ {body} }}"
        return model(text, self.opset, ir, **weights)

    def feeds(self):
        for size in self.sizes:
            feed = {"choice": np.array(True)} if self.in_branch else {}
            for seed, (name, dims) in enumerate(self.declared(), 100):
                shape = [int(n) if n.isdigit() else size for n in dims.split(",") if n]
                array = 3 * floats(*shape, seed=seed)
                feed[name] = np.asarray(
                    self.values(array) if self.values else array, DTYPES[self.element]
                )
            yield feed

    def optimized(self):
        needs_opset(self.opset)
        tolerance = max(self.tolerance, 4e-3) if self.element == "float16" else self.tolerance
        options = {"runtime_version": self.release} if self.release else {}
        options |= {"allow_unsupported": True} if self.keeps_float16 else {}
        options |= {"provider": self.provider} if self.provider else {}
        return optimized(
            self.model(), *self.feeds(), level=self.level, tolerance=tolerance, **options
        )


def case(body, **changes):
    return Case(body).but(**changes)


def with_extremes(array):
    array.reshape(-1)[:3] = [np.nan, np.inf, -np.inf][: array.size]
    return array


def rows(table):
    """A table lists, for each rule, its cases by name."""
    found = [
        pytest.param(rule, row, id=f"{rule}: {name}")
        for rule, named in table.items()
        for name, row in named.items()
    ]
    return pytest.mark.parametrize(("rule", "row"), found)


def assert_fires(rule, row):
    """The row is a case and the operators that are left, but for float16's casts and the If."""
    source, wanted = row
    result = source.optimized()
    assert rule in result.fired
    ignored = {"If", "Identity"} if source.in_branch else set()
    ignored |= {"Cast"} if source.element == "float16" else set()
    left = Counter({name: n for name, n in result.operators.items() if name not in ignored})
    assert left == Counter(wanted.split())


def assert_stops(rule, source):
    assert rule not in source.optimized().fired

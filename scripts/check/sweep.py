"""Convert every operator at every opset and in every float type, and run it on extreme values.

The nodes are those of onnx's operator cases. Wherever the runtime runs the source, our file must
give the same bits. Exits 1 on a difference, or on a refusal of a model that the runtime can write.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import ort_convert
from scripts.common.cases import Case, Outputs, load_error, operator_cases, run

OPSETS = range(7, onnx.defs.onnx_opset_version() + 1)
FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
EXTREMES = (89, -89, 0.0, -0.0, 12, 300, 65504, -65504, 6e-8, 1e38, np.inf, -np.inf, np.nan)
RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# Floats in their first input become sizes or indices, on which extremes exhaust the memory.
TAKES_SIZES = ("Range", "OneHot", "NonMaxSuppression")


def single_nodes(per_operator: int) -> list[Case]:
    """Of each operator's cases with a float input, the first, the last and some between."""
    found = defaultdict(list)
    for case in operator_cases():
        node, *others = case.model.graph.node
        has_floats = any(getattr(feed, "dtype", None) == np.float32 for feed in case.feeds.values())
        if has_floats and not (others or node.domain or node.op_type.startswith(RANDOM)):
            found[node.op_type].append(case)
    return [
        cases[index]
        for cases in found.values()
        for index in sorted({*np.linspace(0, len(cases) - 1, per_operator).astype(int)})
    ]


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Operators whose form changed, such as Clip, need onnx's converter."""
    moved = helper.make_model(model.graph, opset_imports=[helper.make_opsetid("", opset)])
    moved.ir_version = model.ir_version
    try:
        onnx.checker.check_model(moved)
    except onnx.checker.ValidationError:
        with suppress(RuntimeError, onnx.version_converter.ConvertError):
            return onnx.version_converter.convert_version(model, opset)
    return moved


def variants(case: Case, elements: tuple[int, ...] = FLOAT_TYPES) -> Iterator[Case]:
    for opset in OPSETS:
        for element in elements:
            model, feeds = at_opset(case.model, opset), dict(case.feeds)
            for value in (*model.graph.input, *model.graph.output):
                if value.type.tensor_type.elem_type == TensorProto.FLOAT:
                    value.type.tensor_type.elem_type = element
            del model.graph.value_info[:]
            dtype = helper.tensor_dtype_to_np_dtype(element)
            for number, (name, feed) in enumerate(feeds.items()):
                if getattr(feed, "dtype", None) == np.float32:
                    values = feed.astype(np.float64)
                    if number == 0 and model.graph.node[-1].op_type not in TAKES_SIZES:
                        values.flat[: len(EXTREMES)] = EXTREMES
                    with np.errstate(over="ignore"):
                        feeds[name] = values.astype(dtype)
            yield Case(f"{case.name}, opset {opset}, {dtype}", model, feeds)


def same_bits(expected: Outputs, actual: Outputs | None) -> bool:
    try:
        np.testing.assert_equal(actual, expected)
    except AssertionError:
        return False
    return True


def judge(case: Case) -> str:
    source = case.model.SerializeToString()
    expected = run(source, case.feeds)
    if expected is None:
        return "the source fails"
    try:
        data = ort_convert.dumps(source, supplement=False, optimize=None)
    except ort_convert.ConvertError:
        with tempfile.TemporaryDirectory() as scratch:
            unwritable = load_error(source, Path(scratch, "theirs.ort"))
        return "the source fails" if unwritable else "refused"
    return "match" if same_bits(expected, run(data, case.feeds)) else "differ"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3, metavar="N", help="of each operator")
    parser.add_argument("--match", default="", help="only cases whose name holds this text")
    arguments = parser.parse_args()
    tally = Counter[str]()
    for original in single_nodes(arguments.cases):
        for case in variants(original) if arguments.match in original.name else ():
            tally[verdict := judge(case)] += 1
            if verdict in ("refused", "differ"):
                print(f"{case.name}: {verdict}", flush=True)
    print(", ".join(f"{verdict}: {count:,}" for verdict, count in sorted(tally.items())))
    return int(bool(tally["refused"] or tally["differ"] or not tally["match"]))


if __name__ == "__main__":
    sys.exit(main())

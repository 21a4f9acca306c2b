"""Drawn models come back byte for byte, and the strategies reach the cases that they are for."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from hypothesis import Phase, given, settings
from onnx import NodeProto, SparseTensorProto, TensorProto, numpy_helper

import ort_convert
from ort_convert.graph.streams.payloads import read_all
from ort_convert.passes.optimizing.weights import HELD
from tests.model_strategies import (
    LAYERS,
    folders,
    layer_models,
    looping_models,
    parts,
    sparse_models,
)
from tests.strategies import share
from tests.support import NEWEST, tables

OPTIMIZED = [
    (name, level)
    for name in LAYERS
    for level in ("cpu", "standard")
    if (name, level) != ("quantised product", "standard")  # Its kernel is not a standard one.
]


def assert_restores(source, *levels):
    for level in levels:
        data = ort_convert.dumps(source, optimize=level, **NEWEST)
        assert ort_convert.loads(data).SerializeToString() == source.SerializeToString()


@share(4)
@given(sparse_models)
def test_sparse_tensors_restore(source):
    assert_restores(source, None, "cpu")


@share(4)
@given(looping_models)
def test_loop_and_scan_bodies_restore(source):
    assert_restores(source, None, "cpu")


@share(4)
@given(folders())
def test_external_data_restores_with_zeros_between_its_ranges(folder):
    expected = {location: bytearray(len(data)) for location, data in folder.files.items()}
    for location, offset, length in folder.ranges:
        run = slice(offset, offset + length)
        expected[location][run] = folder.files[location][run]
    expected["model.onnx"] = folder.model.SerializeToString()

    with TemporaryDirectory(dir=".") as scratch:  # The fixture's folder serves every example.
        source, converted = Path(scratch, "source"), Path(scratch, "model.ort")
        for location, data in (folder.files | {"model.onnx": expected["model.onnx"]}).items():
            (source / location).parent.mkdir(parents=True, exist_ok=True)
            (source / location).write_bytes(data)
        for level in (None, "cpu"):
            back = Path(scratch, f"from {level}")
            back.mkdir()
            ort_convert.to_ort(source / "model.onnx", converted, optimize=level)
            assert ort_convert.to_onnx(converted, back / "model.onnx").exact
            files = filter(Path.is_file, back.rglob("*"))
            assert {f.relative_to(back).as_posix(): f.read_bytes() for f in files} == expected


@pytest.mark.parametrize("name", LAYERS)
def test_optimized_files_restore_the_weights_that_rules_replaced(name):
    @share(5)
    @given(layer_models(LAYERS[name]))
    def check(source):
        assert_restores(source, "cpu", "standard")

    check()


# ---- What the strategies reach ----


def reach(strategy, *conditions):
    """Fail unless each condition holds for some example."""
    waiting = set(conditions)

    @settings(max_examples=500, phases=[Phase.generate])
    @given(strategy)
    def search(example):
        waiting.difference_update([condition for condition in waiting if condition(example)])
        if not waiting:
            raise Reached

    try:
        search()
    except Reached:
        return
    pytest.fail(f"no example has: {sorted(condition.__name__ for condition in waiting)}")


class Reached(BaseException):
    """Ends a search. Hypothesis would replay and print the example for an `Exception`."""


def bodies(message, op_type=None):
    nodes = (n for n in parts(message, NodeProto) if op_type in (None, n.op_type))
    return [a.g for node in nodes for a in node.attribute if a.HasField("g")]


def test_sparse_models_have_both_layouts_in_both_places():
    def layouts(tensors):
        return {len(sparse.indices.dims) for sparse in tensors if sparse.values.dims[0]}

    def attributes(source):
        return [
            s
            for node in source.graph.node
            for s in parts(node, SparseTensorProto)
            if node.op_type == "Constant"
        ]

    def flat_initializer(source):
        return 1 in layouts(source.graph.sparse_initializer)

    def coordinate_initializer(source):
        return 2 in layouts(source.graph.sparse_initializer)

    def flat_attribute(source):
        return 1 in layouts(attributes(source))

    def coordinate_attribute(source):
        return 2 in layouts(attributes(source))

    reach(
        sparse_models,
        flat_initializer,
        coordinate_initializer,
        flat_attribute,
        coordinate_attribute,
    )


def test_looping_models_are_valid_and_nest_capture_and_own_weights():
    def nests(source, outer, inner):
        onnx.checker.check_model(source, full_check=True)
        return any(
            body.initializer and any("x" in node.input for node in body.node)
            for around in bodies(source, outer)
            for body in bodies(around, inner)
        )

    def scan_in_loop(source):
        return nests(source, "Loop", "Scan")

    def loop_in_scan(source):
        return nests(source, "Scan", "Loop")

    reach(looping_models, scan_in_loop, loop_in_scan)


def test_folders_have_several_files_shared_ranges_and_tensors_everywhere():
    def has_external(messages):
        return any(t.external_data for message in messages for t in parts(message, TensorProto))

    def several_files(folder):
        return len(folder.files) > 1

    def shared_range(folder):
        return any(folder.ranges.count(found) > 1 for found in folder.ranges if found[2])

    def overlap(folder):
        return any(
            location == other and offset < inside < offset + length and size
            for location, offset, length in folder.ranges
            for other, inside, size in folder.ranges
        )

    def gap(folder):
        return sum(map(len, folder.files.values())) > sum(length for *_, length in folder.ranges)

    def in_body(folder):
        return has_external(t for body in bodies(folder.model) for t in body.initializer)

    def in_attribute(folder):
        return has_external(n for n in folder.model.graph.node if n.op_type == "Constant")

    reach(folders(), several_files, shared_range, overlap, gap, in_body, in_attribute)


def replaced(source, rule, level):
    """The source's tensors that the file's graph no longer holds, if the rule has fired."""
    report = ort_convert.to_ort(source, "model.ort", optimize=level, **NEWEST)
    if rule not in report.optimizations:
        return []
    stored = tables(Path("model.ort").read_bytes()).graph.initializers
    kept = {read_all(tensor.payload) for tensor in stored}
    return [t for t in parts(source, TensorProto) if numpy_helper.to_array(t).tobytes() not in kept]


@pytest.mark.parametrize(("name", "level"), OPTIMIZED)
def test_each_layer_has_large_weights_replaced_by_its_rule(name, level):
    def large(source):
        arrays = map(numpy_helper.to_array, replaced(source, LAYERS[name].rule, level))
        return any(array.nbytes > HELD for array in arrays)

    reach(layer_models(LAYERS[name]), large)


def test_replaced_weights_are_of_each_spelling_and_hold_odd_numbers():
    layer = LAYERS["transposed"]

    def typed_float16(tensors):
        return any(t.data_type == TensorProto.FLOAT16 and t.int32_data for t in tensors)

    def raw(tensors):
        return any(t.raw_data for t in tensors)

    def not_finite(tensors):
        return not all(np.isfinite(numpy_helper.to_array(t)).all() for t in tensors)

    tensors = layer_models(layer).map(lambda source: replaced(source, layer.rule, "cpu"))
    reach(tensors, typed_float16, raw, not_finite)

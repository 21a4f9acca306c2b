"""Small models whose work explodes: each converts or is refused, with its true count."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_convert
from ort_convert import UnsupportedModelError
from ort_convert.passes.lowering import expansion
from tests.support import floats, model, run

LEVELS = [None, "standard", "cpu"]


def doubling_functions(depth, leaf="b = Neg(a)"):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    text = f"g (float[1] x) => (float[1] y) {{ y = local.f{depth}(x) }}"
    text += f"{header} f0 (a) => (b) {{ {leaf} }}"
    for n in range(depth):
        text += f"{header} f{n + 1} (a) => (b) {{ h = local.f{n}(a) b = local.f{n}(h) }}"
    return model(text)


def with_sparse(size, count=1, are_inputs=False):
    names = [f"s{number}" for number in range(count)]
    inputs = "".join(f", float[{size}] {name}" for name in names) * are_inputs
    sums = " ".join(f"r{name} = ReduceSum({name})" for name in names)
    total = f"y = Sum(x, {', '.join(f'r{name}' for name in names)})"
    proto = model(f"g (float[1] x{inputs}) => (float[1] y) {{ {sums} {total} }}")
    for name in names:
        values = numpy_helper.from_array(np.float32([2, 3]), name)
        indices = numpy_helper.from_array(np.array([3, size - 1]))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return proto


@pytest.mark.parametrize("level", LEVELS)
def test_functions_are_counted_before_they_are_expanded(level):
    leaf = """c = Constant<value = bool {1}>() b = If(c) <
        then_branch = t () => (float[1] p) { p = Neg(a) },
        else_branch = e () => (float[1] q) { q = Abs(a) }>"""
    with pytest.raises(UnsupportedModelError, match=f"expand to {4 << 30:,} nodes"):
        ort_convert.dumps(doubling_functions(30, leaf), optimize=level)


def test_calls_do_not_count_as_nodes(monkeypatch):
    monkeypatch.setattr(expansion, "MAX_NODES", 64)
    assert (
        ort_convert.inspect(
            ort_convert.dumps(doubling_functions(6), optimize=None)
        ).graph_node_count
        == 64
    )
    with pytest.raises(UnsupportedModelError, match="to 128 nodes, and the limit is 64"):
        ort_convert.dumps(doubling_functions(7), optimize=None)


@pytest.mark.parametrize("level", LEVELS)
def test_a_rank_that_doubles(level):
    nodes = " ".join(f"v{n + 1} = Gather(v{n}, v{n})" for n in range(30))
    source = model(f"g (int64[1, 1] v0) => (int64 y) {{ {nodes} y = Size(v30) }}")
    with pytest.raises(UnsupportedModelError, match=r"node\[7\]: a value has 257 dimensions"):
        ort_convert.dumps(source, optimize=level)


@pytest.mark.parametrize("level", LEVELS)
def test_a_sparse_tensor_that_the_runtime_refuses(level):
    with pytest.raises(UnsupportedModelError, match="has 4,000,000,000,000 bytes"):
        ort_convert.dumps(with_sparse(10**12), optimize=level)


@pytest.mark.parametrize("level", LEVELS)
def test_many_large_sparse_inputs_are_never_made_dense(level):
    source = with_sparse(60_000_000, 40, are_inputs=True)
    tracemalloc.start()
    try:
        with pytest.raises(UnsupportedModelError, match=r"9,600,00\d,\d+ bytes"):
            ort_convert.to_ort(source, "m.ort", optimize=level, supplement=False)
            ort_convert.to_onnx("m.ort")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert os.listdir() == ["m.ort"]


def test_a_sparse_input_comes_back_dense_across_chunks():
    source = with_sparse(1_000_003, are_inputs=True)
    lifted = ort_convert.loads(ort_convert.dumps(source, supplement=False, optimize=None))
    dense = numpy_helper.to_array(lifted.graph.initializer[0])
    assert (np.flatnonzero(dense).tolist(), dense.size) == ([3, 1_000_002], 1_000_003)
    assert run(lifted, x=np.ones(1, "f")) == [6]


@pytest.mark.parametrize("supplement", [True, False])
def test_load_refuses_what_shared_ranges_would_grow_to(supplement):
    names = [f"w{number}" for number in range(2000)]
    source = model(f"g () => (float[1000000] y) {{ y = Sum({', '.join(names)}) }}")
    Path("w.bin").write_bytes(floats(1_000_000).tobytes())
    for name in names:
        tensor = source.graph.initializer.add(name=name, data_type=1, dims=[1_000_000])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="w.bin")
    Path("m.onnx").write_bytes(source.SerializeToString())
    assert ort_convert.to_ort("m.onnx", supplement=supplement, optimize=None).output_bytes < 5e6
    with pytest.raises(UnsupportedModelError, match=r"8,000,\d+,\d+ bytes"):
        ort_convert.load("m.ort")

"""What no portable rule covers is refused by name, never dropped."""

import numpy as np
import pytest

import ort_convert
from ort_convert.passes.lifting.rules import RULES
from tests.passes.lifting.nodes import MS, case, single_node, u8
from tests.support import floats as f
from tests.support import model

ATTENTION = (MS + "Attention", f(2, 3, 8), f(8, 24), f(24))
HEADS = (MS + "MultiHeadAttention", *f(3, 2, 3, 8))
NBITS = (MS + "MatMulNBits", f(2, 16), u8(4, 1, 8), f(4, 1))
LAYOUT = {"K": 16, "N": 4, "block_size": 16}
LOOKUP = (MS + "GatherBlockQuantized", u8(4, 16), np.int64([1]), f(4, 2))


def refused(reason, *node, opset=17, **options):
    (made,) = case(*node, opsets=[opset], **options)
    return pytest.param(made.values, reason, id=reason)


def lift(source):
    data = ort_convert.dumps(source, supplement=False, allow_unsupported=True, optimize=None)
    return ort_convert.loads(data, portable=True)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        refused('attribute "do_rotary"', *ATTENTION, num_heads=2, do_rotary=1),
        refused('attribute "gather_axis"', *LOOKUP, block_size=16, gather_axis=1),
        refused('attribute "quantize_axis"', *LOOKUP, block_size=16, quantize_axis=0),
        refused('input "g_idx"', *NBITS, None, np.zeros(16, np.int32), **LAYOUT),
        refused('input "past_sequence_length"', *HEADS, *[None] * 5, np.int32([0]), num_heads=2),
        refused("output 3", *HEADS, num_heads=2, outputs=[1, 0, 0, 1]),
        refused("mask of rank 4", *ATTENTION, np.ones((2, 1, 3, 3), np.int32), num_heads=2),
        refused("packed key and value", HEADS[0], f(2, 3, 2, 3, 4), num_heads=2),
        refused("from opset 11 on", *NBITS, opset=10, **LAYOUT),
    ],
)
def test_part_of_a_node(node, reason):
    source, _ = single_node(*node)
    with pytest.raises(ort_convert.UnsupportedModelError, match=f"{node[0]} cannot .*{reason}"):
        lift(source)


def test_an_attribute_that_the_rule_never_reads_must_be_at_its_default(monkeypatch):
    """As when a release adds an attribute to an operator that has a rule."""

    def product(alpha):
        node = f"y = com.microsoft.FusedMatMul<alpha = {alpha}>(x, x)"
        return model(f"g (float[2, 2] x) => (float[2, 2] y) {{ {node} }}")

    monkeypatch.setitem(RULES, MS + "FusedMatMul", lambda g, a, b: g.MatMul(a, b))
    assert [node.op_type for node in lift(product(1.0)).graph.node] == ["MatMul"]
    with pytest.raises(ort_convert.UnsupportedModelError, match='its attribute "alpha"'):
        lift(product(2.0))


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Inverse(x)", 17, "com.microsoft.Inverse cannot be written .* no rule for it"),
        ("Gelu(x)", 8, "com.microsoft.Gelu cannot be written .* opset 8 has no Erf"),
    ],
)
def test_a_whole_node(node, opset, message):
    source = model(
        f"g (float[2, 2] x) => (float[2, 2] y) {{ [n] y = com.microsoft.{node} }}", opset
    )
    with pytest.raises(ort_convert.UnsupportedModelError, match=rf'node\[0\] "n": {message}'):
        ort_convert.loads(ort_convert.dumps(source, optimize=None), portable=True)

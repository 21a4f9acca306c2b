import numpy as np
import pytest

from tests.passes.optimizing.support import optimized
from tests.support import floats, model


@pytest.mark.parametrize(
    ("kind", "exponent", "fires"),
    [
        *(("float", power, True) for power in (2, 3, 4)),
        ("float16", 2, True),
        ("float16", 3, False),
        ("float", 5, False),
        ("float", -2, False),
        ("float", [[2]], False),
        ("float", [2, 3], False),
    ],
)
def test_a_small_power_becomes_products(kind, exponent, fires):
    dtype = np.float32 if kind == "float" else np.float16
    proto = model(
        f"g ({kind}[2] x) => ({kind}[] y) {{ y = Pow(x, e) }}", e=np.array(exponent, dtype)
    )
    feed = {"x": np.array([-1.5, 3], dtype)}
    result = optimized(proto, feed, level="standard", tolerance=1e-6, allow_unsupported=True)
    assert ("multiply_for_power" in result.fired) == fires


@pytest.mark.parametrize("expression", ["Sub(x, c)", "Div(c, x)"])
@pytest.mark.parametrize(
    ("shape", "operand", "fires"),
    [
        ((3, 1), (1,), True),
        ((3, 2), (1,), False),
        ((3, 1), (1, 1, 1), False),
        ((3, 1), (2,), False),
    ],
)
def test_one_number_becomes_a_scalar(expression, shape, operand, fires):
    text = f"g (float{list(shape)} x) => (float[] y) {{ y = {expression} }}"
    result = optimized(model(text, c=floats(*operand)), {"x": floats(*shape)})
    assert ("make_operand_scalar" in result.fired) == fires


@pytest.mark.parametrize(
    ("flattened", "axis", "target", "fires"),
    [
        (2, -1, "Shape(x)", True),
        (1, -1, "Shape(x)", False),
        (2, 0, "Shape(x)", False),
        (2, 1, "Identity(other)", False),
    ],
)
def test_softmax_needs_no_flattening_for_the_last_axis(flattened, axis, target, fires):
    proto = model(
        f"""g (float[2, 3, 4] x) => (float[] y) {{
            s = {target}
            f = Flatten<axis = {flattened}>(x)
            p = Softmax<axis = {axis}>(f)
            y = Reshape(p, s)
        }}""",
        other=[4, 3, 2],
    )
    result = optimized(proto, {"x": floats(2, 3, 4)})
    assert ("remove_flattening_around_softmax" in result.fired) == fires

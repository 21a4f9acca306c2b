import pytest

from tests.passes.optimizing.fusion_cases import assert_stops, case

RULE = "run_front_end_in_parts"
FRONT = case(
    """a = Conv<strides=[5]>(x, u) n = InstanceNormalization(a, s, t) p = Add(n, c) r = Relu(p)
    y = Conv<strides=[2]>(r, w, b)""",
    inputs="x[N,1,200]",
    u=(256, 1, 10),
    s=(256,),
    t=(256,),
    c=(256, 1),
    w=(8, 256, 3),
    b=(8,),
    sizes=(2, 1),
    tolerance=1e-4,
)
FIRES = {
    "plain": FRONT,
    "other biases": FRONT.but("x, u", "x, u, t", "w, b", "w"),
    "old opset": FRONT.but(opset=9),
}
STOPS = {
    "a shared step": FRONT.but(outputs="y n"),
    "a step across channels": FRONT.but("Relu", "Softmax<axis=1>"),
    "a term along time": FRONT.but(c=(39,)),
    "groups": FRONT.but("strides=[2]", "group=2", w=(8, 128, 3)),
    "a wide input": FRONT.but(inputs="x[N,8,200]", u=(256, 8, 10)),
    "standard": FRONT.but(level="standard"),
}


@pytest.mark.parametrize("name", FIRES)
def test_fires(name):
    result = FIRES[name].optimized()
    assert (result.fired[RULE], result.operators["InstanceNormalization"]) == (1, 4)


@pytest.mark.parametrize("name", STOPS)
def test_stops(name):
    assert_stops(RULE, STOPS[name])

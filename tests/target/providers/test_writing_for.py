"""--provider, and `standard` for a provider that is not named."""

import numpy as np
import pytest

import ort_convert
from ort_convert.cli import main
from ort_convert.passes.lowering.devices import GUARD
from ort_convert.pipeline.fitting import Coverage
from ort_convert.target.facts import PROVIDERS
from tests.passes.optimizing.fusion_cases import case
from tests.passes.optimizing.support import optimized
from tests.support import floats, has, model, save

EACH_PROVIDER = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(
            not has(onnxruntime=found.oldest_release),
            reason=f"needs onnxruntime {found.oldest_release} for {name}",
        ),
    )
    for name, found in PROVIDERS.items()
]

IMAGE = "x[1,4,8,8]"
SWISH = "a{n} = Add(c{n}, $3) l{n} = Clip(a{n}, $0, $6) m{n} = Mul(c{n}, l{n}) h{m} = Div(m{n}, $6)"
NORM = """a = Sin(x) s = Sigmoid(a) m = ReduceMean<axes=[-1]>(s) d = Sub(s, m) q = Mul(d, d)
    v = ReduceMean<axes=[-1]>(q) e = Add(v, $1e-5) r = Sqrt(e) n = Div(d, r) y = Relu(n)"""
AT_RISK = {
    "hard-swishes": case(
        "h0 = Relu(x) "
        + " ".join(f"c{n} = Conv(h{n}, w) {SWISH.format(n=n, m=n + 1)}" for n in range(3))
        + " y = Relu(h3)",
        inputs=IMAGE,
        w=(4, 4, 1, 1),
    ),
    "norm": case(NORM, inputs="x[2,3,8]"),
    "pad": case(
        "r = Relu(x) p = Pad(r, pads) a = AveragePool<kernel_shape=[3, 3]>(p) y = Relu(a)",
        inputs=IMAGE,
        pads=np.int64([0, 0, 1, 1] * 2),
    ),
    "residual": case("p = MatMul(x, w) s = Add(p, x) y = Relu(s)", inputs="x[3,8]", w=(8, 8)),
    "slices": case(
        "r = Relu(x) a = Slice(r, z, k, o) b = Slice(r, k, e, o) y = Concat<axis=1>(b, a)",
        inputs=IMAGE,
        opset=11,
        **{name: np.int64([n]) for name, n in {"z": 0, "k": 3, "e": 4, "o": 1}.items()},
    ),
}


def between(nodes, inputs=IMAGE, **more):
    return case(f"a = Relu(x) {nodes} y = Tanh(b)", inputs=inputs, **more)


REFUSED = {
    "coreml": [
        between("b = Flatten(a)"),
        between("b = Abs(a)"),
        between("b = Sum(a, x, a)"),
        between("b = Gemm<transA=1, alpha=0.5, beta=2.0>(a, w, c)", "x[8,3]", w=(8, 4), c=(3, 4)),
        between("b = BatchNormalization(a, c, c, c, v)", "x[2,3]", c=(3,), v=np.ones(3, "f")),
    ],
    "coreml-neuralnetwork": [
        between("b = MatMul(a, w)", "x[2,3,8]", w=(8, 4)),
        between("b = Concat<axis=2>(a, x)"),
        between("b = Unsqueeze(a, n)", n=np.int64([0])),
        between("b = Neg(a)"),
        between("b = Pad(a, n)", n=np.int64([0, 0, 1, 0] * 2)),
        between("b = InstanceNormalization(a, c, c)", c=(4,)),
        between("b = Gather<axis=2>(a, n)", "x[1,2,3,2,2]", n=np.int64(-1)),
    ],
    "nnapi": [
        between(
            "b = Conv<pads=[2, 1], strides=[2], dilations=[2]>(a, w)", "x[1,4,20]", w=(6, 4, 3)
        ),
        between("b = MaxPool<kernel_shape=[3]>(a)", "x[1,4,20]"),
        between("b = HardSigmoid<alpha=0.3, beta=-0.2>(a)"),
        between("b = Clip(a, $0.5, $2)"),
        between("b = LayerNormalization<axis=2>(a, w, w)", w=(8, 8)),
        between("s = Add(a, $1) b = Reciprocal(s)"),
        between("c, d = Split<axis=1>(a, n) b = Mul(c, d)", n=np.int64([1, 3])),
        between("b = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(a)"),
    ],
}


def partitions(data, provider):
    found = ort_convert.inspect(data, provider=provider).provider
    return len(found.partitions), found.node_count - found.supported_node_count


@pytest.mark.parametrize("provider", EACH_PROVIDER)
@pytest.mark.parametrize("name", AT_RISK)
def test_optimising_costs_no_partition(name, provider):
    source = AT_RISK[name]
    plain = partitions(ort_convert.dumps(source.model(), optimize=None), provider)
    for named in (None, provider):
        result = optimized(source.model(), *source.feeds(), level="standard", provider=named)
        count, refused = partitions(result.data, provider)
        assert count <= plain[0]
        assert refused <= plain[1] + (GUARD.encode() in result.data)


def test_a_rule_fires_for_a_provider_that_takes_its_result():
    source = AT_RISK["hard-swishes"].model()
    fired = {p: optimized(source, level="standard", provider=p).fired for p in ("coreml", "nnapi")}
    assert "fuse_hard_sigmoid" in fired["coreml"]
    assert "fuse_hard_sigmoid" not in fired["nnapi"]


@pytest.mark.parametrize(
    ("provider", "source"), [(name, source) for name in REFUSED for source in REFUSED[name]]
)
def test_what_is_refused_is_written_another_way(provider, source):
    assert partitions(ort_convert.dumps(source.model(), optimize=None), provider)[1]
    result = optimized(source.model(), *source.feeds(), level="standard", provider=provider)
    assert partitions(result.data, provider) == (1, 0)


def test_a_lone_node_becomes_no_partition():
    source = case("a = Erf(x) h = HardSigmoid(a) y = Erf(h)", inputs=IMAGE)
    assert partitions(ort_convert.dumps(source.model(), provider="nnapi"), "nnapi") == (0, 3)


def test_an_equivalent_that_only_begins_a_partition_is_not_kept():
    """The Reshape would be taken, but not alone, so the rule cannot tell from its neighbours."""
    nodes = "a = Erf(x) r = Reshape(a, s) h = HardSigmoid(r) y = Erf(h)"
    source = case(nodes, inputs="x[2,8]", s=np.int64([4, 4]))
    assert partitions(ort_convert.dumps(source.model(), provider="nnapi"), "nnapi") == (0, 4)


@pytest.mark.parametrize("options", [{"provider": "coreml"}, {"optimize": "standard"}])
def test_a_lost_partition_gets_a_warning(options):
    """Without the Identity, the Erf reads the output `y`, whose rank may not be declared."""
    nodes = "a = Relu(x) y = Identity(a) e = Erf(a) z = Tanh(e)"
    ranked, unranked = (
        model(f"g (float[2] x) => (float[{shape}] y, float[2] z) {{ {nodes} }}")
        for shape in ("2", "")
    )
    assert not ort_convert.to_ort(save(ranked), **options).warnings
    (warning,) = ort_convert.to_ort(save(unranked), **options).warnings
    assert "coreml takes 0% of the work in 2 partitions, where it takes 0% in 1" in warning
    assert not ort_convert.to_ort(save(unranked)).warnings


@pytest.mark.parametrize(
    ("now", "is_as_good"),
    [
        (Coverage(0.5, 2, 50), True),
        (Coverage(0.5, 3, 50), False),
        (Coverage(0.6, 3, 40), True),
        (Coverage(0.4, 1, 60), False),
        (Coverage(0.4, 2, 50), True),
        (Coverage(0.5, 2, 60), True),
    ],
)
def test_the_work_counts_before_the_partitions(now, is_as_good):
    assert now.is_as_good_as(Coverage(share=0.5, partitions=2, work_left=50)) == is_as_good


def test_nnapi_gets_unsigned_activations():
    text = """g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) u = DequantizeLinear(w, s, z)
        c = Conv(d, u) r = QuantizeLinear(c, s, z) y = DequantizeLinear(r, s, z) }"""
    proto = model(text, s=np.float32(0.031), z=np.int8(0), w=np.int8(floats(4, 4, 1, 1) * 9))
    result = optimized(
        proto, {"x": floats(1, 4, 8, 8)}, level="standard", provider="nnapi", tolerance=0.02
    )
    assert partitions(result.data, "nnapi") == (1, 0)


HALVES = """g (float16[1, 4, 8, 8] x) => (float16[1, 4, 8, 8] y) {
    c = Conv(x, w) r = Relu(c) l = LRN<size=3>(r) y = Conv(l, w) }"""


@pytest.mark.parametrize("provider", EACH_PROVIDER)
def test_float16_stays_where_the_provider_takes_it(provider):
    source = save(model(HALVES, w=floats(4, 4, 1, 1).astype(np.float16)))
    report = ort_convert.to_ort(source, provider=provider)
    kinds = {array.dtype.name for array in ort_convert.weights(report.destination).values()}
    assert kinds == {"float16" if provider == "coreml" else "float32"}
    assert report.provider.multiply_add_share == 1
    assert any("MLProgram" in warning for warning in report.warnings) == (provider == "coreml")
    assert ort_convert.inspect(report.destination).op_type_counts["Cast"] == 2
    assert ort_convert.verify(source, report.destination, run=True).ok


def test_the_summary_gives_the_partitions_and_the_share(capsys):
    source = str(save(AT_RISK["residual"].but(inputs="x[batch,8]").model()))
    assert main(["to-ort", source, "--provider", "nnapi"]) == 0
    assert "0 partitions, by an estimate; try --dim batch=N" in capsys.readouterr().out
    assert main(["to-ort", source, "--provider", "nnapi", "--dim", "batch=1"]) == 0
    assert "nnapi takes 100% of the work (2 of 2 nodes) in 1 partition" in capsys.readouterr().out


@pytest.mark.parametrize("provider", [None, *EACH_PROVIDER])
def test_known_sizes_are_folded(provider):
    source = case("s = Shape(x) n = Gather(s, i) c = Cast<to=1>(n) y = Mul(x, c)", i=np.int64(1))
    result = optimized(source.model(), *source.feeds(), level="standard", provider=provider)
    assert result.operators == {"Mul": 1}


def test_large_float16_weights_are_widened_for_a_provider_that_wants_them_constant():
    text = "g (float16[1, 256] x) => (float16[1, 256] y) { y = MatMul(x, w) }"
    source = save(model(text, w=floats(256, 256).astype(np.float16)))
    assert ort_convert.to_ort(source, provider="nnapi").provider.multiply_add_share == 1

"""The conditions that changed between releases, and those of the newer operators."""

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert.target import facts
from ort_convert.target.operators.releases import (
    OLDEST_RELEASE,
    RELEASES,
    parse_release,
    releases_from,
)
from ort_convert.target.providers.history import listed, newest_opset
from ort_convert.target.providers.placement import conditions_of, place
from ort_convert.target.providers.values import GraphValues
from tests.support import floats, model, save, tables

PROGRAM, NETWORK, NNAPI = PROVIDERS = ("coreml", "coreml-neuralnetwork", "nnapi")
BOTH = (PROGRAM, NETWORK)
WEIGHTS = {
    "w": floats(1, 1, 1, 1),
    "first": np.int64(0),
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "pair": np.array([1, 1]),
    "cell": np.array([[0]]),
    "rows": np.array([1, 0, 0, 1, 0, 0]),
    "columns": np.array([0, 0, 2, 0, 0, 2]),
    "twice": np.float32([1, 1, 2, 2]),
}
FUSED = 'y = com.microsoft.FusedConv<activation="Relu">(x, w)'
REFLECT = 'y = Pad<mode="reflect">'
# The providers, the first release to take it, the input, the nodes, the opset, the reason before.
GAINS = [
    ([PROGRAM], "1.22", "float[4]", "y = Gather(x, one)", 17, "lacks"),
    ([PROGRAM], "1.23", "int64[4]", "y = Add(x, x)", 17, "not int64"),
    ([PROGRAM], "1.23", "int64[4]", "y = Shape(x)", 17, "not int64"),
    (BOTH, "1.23", "float[20000]", "y = Relu(x)", 17, "16384"),
    (BOTH, "1.23", "float[N,4]", "y = Softmax(x)", 13, "open size"),
    (PROVIDERS, "1.23", "float[1,1,2,2]", "y = Conv(x, w)", 22, "opset 21 or earlier"),
    (PROVIDERS, "1.24", "float[2,2]", "y = Transpose(x)", 24, "or earlier"),
    ([PROGRAM], "1.24", "float16[4]", "y = Gather(x, one)", 17, "not float16"),
    *(
        ([PROGRAM], "1.24", "float[4]", f"y = {op}(x)", 17, "lacks")
        for op in ("Elu", "Exp", "Softplus")
    ),
    (BOTH, "1.26", "float[4]", "y = HardSigmoid(x)", 17, "lacks"),
    ([PROGRAM], "1.26", "float[4]", "y = com.microsoft.QuickGelu(x)", 17, "lacks"),
    ([PROGRAM], "1.26", "float[4,4,4]", "y = Pad(x, rows)", 17, "lacks"),
    ([PROGRAM], "1.26", "float[4,4,4]", f"{REFLECT}(x, columns)", 17, "lacks"),
    *(
        ([PROGRAM], "1.27", "float[4]", f"y = {op}(x)", 17, "lacks")
        for op in ("Ceil", "Cos", "Sin")
    ),
    (BOTH, "1.27", "float[4]", "y = Identity(x)", 17, "lacks"),
    (BOTH, "1.27", "int32[4]", "y = Tile(x, two)", 17, "lacks"),
    (BOTH, "1.27", "float[4,4]", "y = Gather(x, first)", 17, "scalar"),
    (BOTH, "1.27", "float[4]", "y, z = Split<split=[1,3]>(x)", 11, "opset 13"),
    ([PROGRAM], "1.27", "bool[4,N]", "y = GatherND(x, cell)", 17, "lacks"),
    ([PROGRAM], "1.27", "float[1,1,2,2]", FUSED, 17, "lacks"),
    ([PROGRAM], "1.27", "float[4]", "y = Cast<to=6>(x)", 17, "from a node"),
    ([PROGRAM], "1.27", "bool[4]", "y = Cast<to=1>(x)", 17, "not bool"),
    ([PROGRAM], "1.27", "float[4]", "r = Relu(x) y = Cast<to=9>(r)", 17, "cast to bool"),
    ([PROGRAM], "1.28", "bool[4]", "y = And(x, x)", 17, "lacks"),
    ([PROGRAM], "1.28", "bool[4]", "y = Where(x, twice, twice)", 17, "lacks"),
]
ARG_MAX = "y = Cast<to=6>(a)"
# The providers, the input, the nodes, the opset, and a reason that the newest release gives.
REFUSALS = [
    (BOTH, "float[1,1,1,20000]", "y = Conv(x, w)", 17, "no input may have a size"),
    (BOTH, "float[1,1,1,16384]", "y = Conv<pads=[0,1,0,1]>(x, w)", 17, "no result may have"),
    ([PROGRAM], "float[1,1,1,20000]", "y = ConvTranspose(x, w)", 17, "16384"),
    ([PROGRAM], "float[1,1,1,20000]", FUSED, 17, "16384"),
    ([PROGRAM], "float[1,1,2,2]", FUSED.replace("Relu", "Elu"), 17, "activation"),
    (BOTH, "float[N,4]", "y = Softmax(x)", 11, "open size"),
    (BOTH, "int32[4]", "y = Add(x, x)", 17, "not int32"),
    (BOTH, "float[N,4]", "y = Gather(x, first)", 17, "open size"),
    (BOTH, "float[1,1,1,1,2]", "y = Gather(x, first)", 17, "not 5"),
    (BOTH, "float[0,1,2,2]", "y = Resize(x, , twice)", 17, "empty"),
    (BOTH, "float[4]", "y = Tile(x, zero)", 17, "empty"),
    (BOTH, "float[1]", "y, z = Split<num_outputs=2>(x)", 18, "empty"),
    ([NETWORK], "float[4]", "s = Shape(x) y = Tile(x, s)", 17, "constant"),
    ([NETWORK], "float[4]", f"a = ArgMax(x) {ARG_MAX} z = Neg(a)", 17, "only reader"),
    ([NETWORK], "float[4]", f"a = ArgMax<select_last_index=1>(x) {ARG_MAX}", 17, "ArgMax before"),
    ([PROGRAM], "float[N,4]", "y = GatherND(x, cell)", 17, "open size"),
    ([PROGRAM], "int64[1,1]", "y = GatherND(x, x)", 17, "constant"),
    ([PROGRAM], "int64[4]", "y = Pad(x, pair)", 17, "not int64"),
    ([PROGRAM], "float[4]", 'y = Pad<mode="edge">(x, pair)', 17, "constant or reflect"),
    ([PROGRAM], "float[4,4,4]", f"{REFLECT}(x, rows)", 17, "last two"),
    ([PROGRAM], "float[4,4,2]", f"{REFLECT}(x, columns)", 17, "whole axis"),
    ([NNAPI], "float[4]", "y = Slice(x, zero, two, , one)", 17, "given its axes"),
    ([NNAPI], "float[4]", "y = Pad(x, pair, , zero)", 18, "given its value"),
]


def graph(given, nodes, opset=17):
    source = model(f"g ({given} x) => (float y) {{ {nodes} }}", opset, **WEIGHTS)
    source.graph.output[0].ClearField("type")
    if "com.microsoft" in nodes and all(o.domain != "com.microsoft" for o in source.opset_import):
        source.opset_import.add(domain="com.microsoft", version=1)
    return source


def values_of(given, nodes, opset=17):
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"needs a newer onnx for opset {opset}")
    source = graph(given, nodes, opset)
    return GraphValues(tables(ort_convert.dumps(source, allow_unsupported=True, optimize=None)))


def reasons(values, name, version=RELEASES[-1]):
    """For each node by itself, whatever its partition is worth."""
    provider = conditions_of(facts.PROVIDERS[name], parse_release(version))
    placement = place(values, provider._replace(fault_of_partition=lambda values, nodes: ""))
    return " ".join(reason.text for reason in placement.reasons.values())


@pytest.mark.parametrize("case", GAINS, ids=lambda case: " ".join(case[1:4]))
def test_a_release_takes_what_the_one_before_refuses(case):
    providers, version, *parts, reason = case
    values, position = values_of(*parts), RELEASES.index(version)
    for name in providers:
        assert reason in reasons(values, name, RELEASES[position - 1])
        assert {reasons(values, name, later) for later in RELEASES[position:]} == {""}


@pytest.mark.parametrize("case", REFUSALS, ids=lambda case: " ".join(case[1:3]))
def test_refusals_of_the_newest_release(case):
    providers, *parts, reason = case
    for name in providers:
        assert reason in reasons(values_of(*parts), name)


@pytest.mark.parametrize("name", BOTH)
def test_an_even_split_needs_its_size_from_1_27(name):
    values = values_of("float[N]", "y, z = Split(x)", 13)
    assert not reasons(values, name, "1.26")
    assert "open size" in reasons(values, name, "1.27")


@pytest.mark.parametrize("name", BOTH)
def test_a_trivial_partition_is_dropped_from_1_27(name):
    before, after = (
        conditions_of(facts.PROVIDERS[name], parse_release(v)) for v in ("1.26", "1.27")
    )
    idle = values_of("float[2,3]", "t = Transpose(x) y = Transpose(t)")
    assert place(idle, before).partitions
    assert not place(idle, after).partitions
    assert not place(values_of("float[2,3]", "t = Transpose(x) y = Relu(t)"), after).reasons


def test_the_limit_on_the_opset():
    versions = ("1.22", "1.23", "1.24", "1.27", "1.28", "1.31", "1.32")
    assert [newest_opset(parse_release(v)) for v in versions] == [21, 23, 25, 25, 27, 27, 28]


@pytest.mark.parametrize("name", PROVIDERS)
def test_the_ends_of_the_history(name):
    oldest_read = conditions_of(facts.PROVIDERS[name], parse_release("1.21")).operators
    assert conditions_of(facts.PROVIDERS[name], OLDEST_RELEASE).operators == oldest_read
    assert conditions_of(facts.PROVIDERS[name], releases_from("1.21")).operators == oldest_read
    assert conditions_of(facts.PROVIDERS[name]).operators >= set(listed()[name])


def test_only_programs_take_float16():
    assert [bool(facts.PROVIDERS[name].float16_warning) for name in PROVIDERS] == [
        True,
        False,
        False,
    ]


def test_the_command_follows_the_runtime_version(cli):
    command = ("inspect", save(graph("float[4]", "y = Exp(x)")), "--provider", PROGRAM)
    for flags, count in (([], 1), (["--runtime-version", "1.23"], 0)):
        assert f"{count} of 1" in cli(*command, *flags)[1]
        assert cli(*command, *flags, "--graph")[1].count("partition 1") == count

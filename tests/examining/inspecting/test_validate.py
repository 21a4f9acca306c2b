import json

import pytest

import ort_convert
from ort_convert.graph.model import Argument, Operation
from tests.support import branching, linear, model, rebuilt, save, tables, written_by_runtime


def test_every_problem_at_once_and_none_that_only_follows(cli):
    source = model(
        """g (float[2] x, bfloat16[2] h) => (float[2] y) {
            [first] a = Add(x)
            [follows] b = Neg(a)
            [second] c = Neg(nothing)
            [third] d = Pow(h, h)
            y = Add(x, w)
        }""",
        w=[1.0, 2.0],
    )
    source.graph.initializer[0].data_type = 1
    status, output, _ = cli("validate", save(source), "--json")
    places = sorted(problem["place"] for problem in json.loads(output)["problems"])
    assert (status, places) == (
        1,
        [
            'graph.initializer[0] "w"',
            'graph.node[0] "first"',
            'graph.node[2] "second"',
            'graph.node[3] "third"',
        ],
    )


def test_paths_bytes_and_protos_of_both_formats():
    source = branching()
    for given in (
        source,
        source.SerializeToString(),
        save(source),
        ort_convert.dumps(source, optimize=None),
        written_by_runtime(source, True),
    ):
        assert ort_convert.validate(given).ok
        assert ort_convert.inspect(given).parse_ok


def test_a_name_of_an_enclosing_graph_defined_again():
    source = branching()
    branch = source.graph.node[1].attribute[1].g
    branch.node[0].output[0] = branch.output[0].name = "d"
    (problem,) = ort_convert.validate(source).problems
    assert problem.place == 'graph.node[1] "choose" › attribute "else_branch" › graph.node[0]'
    assert "defined twice" in problem.message


def test_wrong_annotations_are_warnings():
    result = ort_convert.validate(
        model("g (float[2] x) => (float[2] y) <float[5] h> { h = Neg(x) y = Neg(h) }")
    )
    assert result.ok
    assert '"h" is wrong' in result.warnings[0]


def test_runtime_version_applies_to_both_formats():
    source = model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 21)
    for given in (source, ort_convert.dumps(source, optimize=None)):
        assert ort_convert.validate(given, runtime_version="1.18").ok
        assert (
            "lacks opset 21"
            in ort_convert.validate(given, runtime_version="1.17").problems[0].message
        )


def then_branch(stored):
    return stored.graph.nodes[1].operation.get("then_branch")


def change(target, **fields):
    for name, value in fields.items():
        setattr(target, name, value)


FAULTS = {
    "an input edge is missing": lambda m: m.graph.input_edges[1].clear(),
    "an output edge is missing": lambda m: m.graph.output_edges[0].clear(),
    "an input edge is spurious": lambda m: m.graph.input_edges[0].extend([1, 0, 0]),
    'implicit_inputs should be ["d", "x"]': lambda m: change(
        m.graph.nodes[1], implicit_inputs=["d"]
    ),
    "input_arg_counts is [2]": lambda m: change(m.graph.nodes[0], input_arg_counts=(2,)),
    "since_version should be 14": lambda m: change(
        m.graph.nodes[0], operation=Operation("Add", since_version=17)
    ),
    'default attribute "alpha" is missing': lambda m: change(
        then_branch(m).nodes[0], operation=Operation("LeakyRelu", since_version=16)
    ),
    'resolver has no entry for ":Neg:13"': lambda m: m.resolver.pop(":Neg:13"),
    'entry for ":Add:14" is wrong': lambda m: m.resolver.update(
        {":Add:14": {"T": [Argument(0, 1)]}}
    ),
    'node_args has no entry for "d"': lambda m: then_branch(m).types.pop("d"),
    "no entry for the empty name": lambda m: change(m.graph.nodes[0], outputs=["d", ""]),
    "max_node_index is 1": lambda m: change(m.graph, max_node_index=1),
    "2 nodes have the index 0": lambda m: change(m.graph.nodes[1], number=0),
    "returned without an Identity": lambda m: change(then_branch(m), outputs=["d"]),
    'domain "" is not imported': lambda m: m.opsets.clear(),
    "Constant has no kernel": lambda m: change(
        m.graph.nodes[0], operation=Operation("Constant", since_version=13)
    ),
    "which nothing defines": lambda m: change(m.graph.nodes[0], inputs=["x", "gone"]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_wiring_fault_is_named(message):
    stored = tables(ort_convert.dumps(branching(), optimize=None))
    assert ort_convert.validate(rebuilt(stored)).ok
    FAULTS[message](stored)
    assert any(message in p.message for p in ort_convert.validate(rebuilt(stored)).problems)


@pytest.mark.parametrize("message", [*list(FAULTS)[:5], *list(FAULTS)[6:9]])
def test_rewriting_mends_the_wiring(message):
    stored = tables(ort_convert.dumps(branching(), optimize=None))
    FAULTS[message](stored)
    assert ort_convert.validate(ort_convert.dumps(rebuilt(stored), optimize=None)).problems == ()


def test_the_verifiers_limits(monkeypatch):
    data = ort_convert.dumps(linear(), optimize=None)
    monkeypatch.setattr("ort_convert.target.checks.limits.MAX_TABLES", 20)
    monkeypatch.setattr("ort_convert.target.checks.limits.MAX_TABLE_DEPTH", 5)
    assert ["verifier stops at" in p.message for p in ort_convert.validate(data).problems] == [
        True,
        True,
    ]


def test_a_map_whose_key_type_does_not_exist():
    source = model("g (float[2] x) => (map(int64, float[2]) y) { y = local.Mine(x) }")
    source.graph.output[0].type.map_type.key_type = -1
    assert "no operator local.Mine" in ort_convert.validate(source).problems[0].message


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [("h = Cast<to = 1>(x) h = Cast<to = 10>(h) y = Neg(h)", 17), ("y = com.microsoft.Gelu(x)", 0)],
)
def test_an_unsound_float16_model_gets_a_verdict(nodes, opset):
    source = model(f"g (float16[2] x) => (float16[2] y) {{ {nodes} z = Neg(x) }}", opset)
    assert not ort_convert.validate(source).ok
    assert not ort_convert.inspect(source).parse_ok

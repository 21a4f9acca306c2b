"""Infer types across subgraphs. The shapes stored here must hold in every branch and iteration."""

from collections.abc import Callable, Sequence

from ort_convert.errors import (
    ConvertError,
    InvalidModelError,
    Reporter,
    UnsupportedModelError,
    quote,
)
from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import BOOL, INT64
from ort_convert.graph.model import Attribute, Graph, Operation
from ort_convert.graph.value_types import (
    Dimension,
    TensorType,
    ValueType,
    either,
    shape_of,
    shapes_conflict,
    type_name,
    with_shape,
)
from ort_convert.graph.walk import map_subgraphs
from ort_convert.target.operators.contents import Integers
from ort_convert.target.operators.typed_node import Types
from ort_convert.target.shapes.assumptions import (
    assumed,
    assuming,
    has_assumption,
    one_of,
    only_assumed,
    proved,
)
from ort_convert.target.shapes.dims import Dims, inserted, replaced
from ort_convert.target.shapes.symbols import with_claim, without_symbols

# Resolves the graph of an attribute, given the types of its inputs.
Resolve = Callable[[Attribute, dict[str, ValueType], Reporter], Graph]
MAX_RETRY_DEPTH = 4  # A Loop body may be resolved three times, which triples with every level.


class UntypedError(Exception):
    """A type is missing because of a problem that has been reported."""


def resolve_subgraphs(
    operation: Operation,
    inputs: Types,
    first_input: Integers | None,
    outputs: Types,
    resolve: Resolve,
    report: Reporter,
    depth: int,
) -> tuple[Operation, Types]:
    """Return the operation with its graphs resolved, and its output types."""
    label = operation.label
    if label not in ("If", "Loop", "Scan"):
        return map_subgraphs(operation, lambda a: _as_declared(a, resolve, report)), outputs
    if label == "If":
        operation = map_subgraphs(
            operation, lambda branch: resolve(branch, _feed(branch, []), report)
        )
        types = _if_outputs(operation, first_input)
    else:
        (attribute,) = (a for a in operation.subgraphs if a.name == "body")
        if label == "Loop":
            body, types = _loop(attribute, inputs, resolve, report, depth)
        else:
            body, types = _scan(operation, attribute, inputs, resolve, report, depth)
        operation = map_subgraphs(operation, lambda _: body)
    fault = f"{label} has {len(outputs)} outputs, but its graph gives {len(types)}"
    _require(len(types) == len(outputs), fault)
    return operation, types


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidModelError(f"{fault}. Export the model again.")


def _present(types: Types) -> list[ValueType]:
    _require(None not in types, "a value that the subgraph needs is omitted")
    return list(filter(None, types))


def _fed_names(graph: Graph, count: int) -> list[str]:
    """Old models list a subgraph's initializers among its inputs, and feed only the others."""
    names = graph.inputs
    if len(names) != count:
        constants = set(graph.constant_names)
        names = [name for name in names if name not in constants]
    fault = f"the subgraph needs {count} distinct inputs, not {len(set(names))}"
    _require(len(set(names) - {""}) == len(names) == count, fault)
    return names


def _feed(attribute: Attribute, types: Sequence[ValueType]) -> dict[str, ValueType]:
    graph: Graph = attribute.value
    given = dict(zip(_fed_names(graph, len(types)), types, strict=True))
    for name, found in given.items():
        declared, fed = type_name(graph.types.get(name, found)), type_name(found)
        _require(declared == fed, f"the subgraph takes {quote(name)} as {declared}, not {fed}")
    return given


def _output_types(graph: Graph) -> list[ValueType]:
    if not all(name in graph.types for name in graph.outputs):
        raise UntypedError
    return [graph.types[name] for name in graph.outputs]


def _as_loaded(result: ValueType, hint: ValueType | None, declared: ValueType | None) -> ValueType:
    """A body's output as the runtime sees it in the source. It drops the sizes that conflict."""
    inferred = without_symbols(with_claim(assumed(result), hint and assumed(hint)))
    is_alike = len(shape_of(inferred) or ()) == len(shape_of(declared) or ())
    if declared and is_alike and shapes_conflict(inferred, declared):
        return either(inferred, declared)
    return with_claim(inferred, declared)


def _as_declared(attribute: Attribute, resolve: Resolve, report: Reporter) -> Graph:
    """Resolve the graph of an operator such as BeamSearch, whose kernel reads declared shapes."""
    source: Graph = attribute.value
    fed = [name for name in source.inputs if name not in source.constant_names]
    fault = f"an input of the subgraph {quote(attribute.name)} has no type"
    _require(all(name in source.types for name in fed), fault)
    graph = resolve(attribute, {name: without_symbols(source.types[name]) for name in fed}, report)
    _output_types(graph)
    for name, declared in zip(graph.outputs, source.outputs, strict=True):
        _claim(graph, name, source.types.get(declared))
    return graph


def _claim(graph: Graph, name: str, claimed: ValueType | None) -> None:
    """Store sizes that the kernel reads from a subgraph's output, though they are not proved."""
    graph.inner_types.setdefault(name, graph.types[name])
    graph.types[name] = with_claim(proved(graph.types[name]), claimed)


def _if_outputs(operation: Operation, condition: Integers | None) -> list[ValueType]:
    first, second = (_output_types(operation.get(name)) for name in ("then_branch", "else_branch"))
    _require(
        _same_types(first, second), "the two branches give outputs of different number or types"
    )
    conflicts = map(shapes_conflict, map(assumed, first), map(assumed, second))
    fault = "the two branches give different shapes, which If allows from opset 11"
    _require(operation.since_version >= 11 or not any(conflicts), fault)
    if condition in ((0,), (1,)):
        return first if condition == (1,) else second
    return list(map(one_of, first, second))


def _same_types(first: list[ValueType], second: list[ValueType]) -> bool:
    return list(map(type_name, first)) == list(map(type_name, second))


def _check_carried(before: list[ValueType], after: list[ValueType]) -> None:
    fault = "the body does not return its carried values with the types it got"
    _require(_same_types(before, after[: len(before)]), fault)


def _loop(
    attribute: Attribute, inputs: Types, resolve: Resolve, report: Reporter, depth: int
) -> tuple[Graph, list[ValueType]]:
    source: Graph = attribute.value
    initial = _present(inputs[2:])
    names = _fed_names(source, 2 + len(initial))
    declared = [source.types.get(name) for name in names]
    # The kernel makes the counter and the condition itself, in the rank that the body declares.
    step, condition = (
        TensorType(element, (1,) if shape_of(claim) else ())
        for element, claim in zip((INT64, BOOL), declared, strict=False)
    )
    if len(inputs) > 1 and inputs[1] and (shape := shape_of(assumed(inputs[1]))) is not None:
        condition = TensorType(BOOL, shape)  # The body must take the rank that is fed.
    # From the second iteration on, the condition is whatever the body has returned.
    counters = [step, only_assumed(condition)]
    unknown = [with_shape(found, None) for found in initial]
    has_scans = len(source.outputs) > 1 + len(initial)
    claimed = [_expected(*pair, has_scans) for pair in zip(initial, declared[2:], strict=True)]

    # Declared shapes of carried values are believed if they hold on entry and after an iteration.
    hinted: list[ValueType] = []
    body = None
    for _ in range(2 if depth < MAX_RETRY_DEPTH else 0):
        if claimed == unknown:
            break
        trial = _tried(attribute, _feed(attribute, counters + claimed), resolve)
        if trial is None:
            break
        results = _output_types(trial)
        hinted = hinted or results
        held = list(map(one_of, map(one_of, claimed, initial), results[1:]))
        if held == claimed:
            body = trial
            break
        claimed = held if len(held) == len(claimed) else unknown
    body = body or resolve(attribute, _feed(attribute, counters + unknown), report)

    results = _output_types(body)
    _check_carried([condition, *initial], results)
    types = list(map(one_of, initial, results[1:]))
    _claim(body, names[1], condition)
    for index in range(1 + len(initial), len(results)):
        # After no iteration at all, a scan output takes its shape from the body's output.
        result, hint = results[index], hinted[index] if hinted else None
        loaded = _as_loaded(result, hint, source.types.get(source.outputs[index]))
        _claim(body, body.outputs[index], loaded)
        types.append(_stacked(result, 0))
    return body, types


def _tried(attribute: Attribute, given: dict[str, ValueType], resolve: Resolve) -> Graph | None:
    """Resolve a body on trial, and return None if that meets a problem."""
    problems: list[ConvertError] = []
    trial = resolve(attribute, given, problems.append)
    return None if problems else trial


def _expected(initial: ValueType, declared: ValueType | None, has_scans: bool) -> ValueType:
    """The declared shape of a carried value, with the sizes on entry in place of its symbols."""
    claim, entry = shape_of(declared), shape_of(initial)
    if claim is None:
        return with_shape(initial, None)
    if entry is None or len(entry) != len(claim):
        entry = (None,) * len(claim)
    if has_scans:  # After no trip, a scan output has 0 for each size that the body leaves open.
        entry = tuple(None if isinstance(size, int) else size for size in entry)
    pairs = zip(claim, entry, strict=True)
    expected = with_shape(initial, tuple(b if isinstance(a, str) else a for a, b in pairs))
    return one_of(expected, initial) if has_assumption(initial) else expected


def _scan(
    operation: Operation,
    attribute: Attribute,
    inputs: Types,
    resolve: Resolve,
    report: Reporter,
    depth: int,
) -> tuple[Graph, list[ValueType]]:
    source: Graph = attribute.value
    is_batched = operation.since_version < 9  # Scan-8 starts with lengths, and has a batch axis.
    outer = (
        [_sliced(found, 0) for found in _present(inputs[1:])] if is_batched else _present(inputs)
    )
    state_count = len(outer) - operation.get("num_scan_inputs")
    _require(0 <= state_count < len(outer), "num_scan_inputs does not fit the node's inputs")
    states = outer[:state_count]
    input_axes = _axes(operation, "scan_input_axes", len(outer) - state_count)
    given = _feed(attribute, states + list(map(_sliced, outer[state_count:], input_axes)))
    # Nothing enforces the declared shapes of the body's inputs. But the runtime infers from them,
    # so the shapes of the source's outputs may rest on them.
    seen = {name: assumed(found) for name, found in given.items()}
    claimed = {name: with_claim(found, source.types.get(name)) for name, found in seen.items()}
    is_worth_trying = claimed != seen and depth < MAX_RETRY_DEPTH
    trial = _tried(attribute, claimed, resolve) if is_worth_trying else None
    body = resolve(attribute, given, report)

    results = _output_types(body)
    _check_carried(states, results)
    hints = _output_types(trial) if trial else results
    types = []
    for index, name in enumerate(body.outputs):
        declared = source.types.get(source.outputs[index])
        loaded = _as_loaded(results[index], hints[index], declared)
        if index < state_count:
            types.append(_last_state(states[index], results[index], loaded))
            loaded = with_claim(without_symbols(assumed(states[index])), loaded)
        _claim(body, name, _allocated(loaded, declared))
        if shape_of(body.types[name]) is None:
            raise UnsupportedModelError(
                f"the shape of the body's output {quote(name)} is not known, and the runtime "
                "allocates by it. State it on the body's output."
            )
    output_axes = _axes(operation, "scan_output_axes", len(results) - state_count)
    scanned = zip(results[state_count:], output_axes, strict=True)
    # A batch's sequences may be shorter, but otherwise there is one trip for each slice.
    shape = None if is_batched else shape_of(outer[state_count])
    trips = shape[input_axes[0]] if shape else None
    types += [_stacked(found, axis, trips) for found, axis in scanned]
    return body, [_stacked(found, 0) for found in types] if is_batched else types


def _allocated(loaded: ValueType, declared: ValueType | None) -> ValueType:
    """A wrong size would fail the run, so one that is not proved must be the source's own."""
    shape, stated = shape_of(loaded), shape_of(declared)
    if shape is None or declared is None or stated is None or len(stated) != len(shape):
        return with_shape(loaded, shape and (None,) * len(shape))
    return either(loaded, declared)


def _last_state(first: ValueType, result: ValueType, loaded: ValueType) -> ValueType:
    """The kernel keeps a state in its first shape, unless all sizes of the result are fixed."""
    shape = shape_of(loaded)
    return first if shape is None or None in shape or loaded == first else one_of(first, result)


def _axes(operation: Operation, name: str, count: int) -> Sequence[int]:
    axes = unpack_ints(operation.get(name, bytes(8 * count)))
    _require(len(axes) == count, f"{name} has {len(axes)} entries, not {count}")
    return axes


def _sliced(value_type: ValueType, axis: int) -> ValueType:
    return _changed(value_type, lambda shape: replaced(shape, _scan_axis(axis, len(shape))))


def _stacked(value_type: ValueType, axis: int, trips: Dimension = None) -> ValueType:
    """The body's symbols are dropped, since they stand for the sizes of one iteration."""

    def change(shape: Dims) -> Dims:
        sizes = tuple(size if isinstance(size, int) else None for size in shape)
        return inserted(sizes, _scan_axis(axis, len(shape) + 1), trips)

    return _changed(value_type, change)


def _scan_axis(axis: int, rank: int) -> int:
    _require(-rank <= axis < rank, f"the scan axis {axis} does not fit a value of rank {rank}")
    return axis


def _changed(value_type: ValueType, change: Callable[[Dims], Dims]) -> ValueType:
    known, seen = (
        found if (shape := shape_of(found)) is None else with_shape(found, change(shape))
        for found in (proved(value_type), assumed(value_type))
    )
    return assuming(known, seen)

"""Find where a difference begins, and which of our rules have touched that place."""

import glob
import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ort_convert.errors import ConvertError
from ort_convert.examining.verifying.pair import ModelPair
from ort_convert.examining.verifying.twins import WIDENED, Twins, name_of
from ort_convert.examining.verifying.verdicts import has_wrong_output
from ort_convert.findings import Location, Verification
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import names_read
from ort_convert.passes.optimizing import RULES
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import lower
from ort_convert.running.measures import HALF_TOLERANCE, KEEPING_VALUES, dot_products, finite
from ort_convert.running.session import Values, report_stage
from ort_convert.target.operators.releases import RELEASES
from ort_convert.target.operators.traits import Trait, has

ROUNDING = 1e-5  # A twin with a smaller relative error does not differ.
SHARE_OF_FINAL = 0.02  # A twin with a smaller share of the outputs' error is hardly its cause.
PARALLEL = 1 - 1e-9  # The cosine of a value with a multiple of itself.
LEAST_LIKENESS = 0.8  # A new conversion stands for the file if they share so many of their nodes.
INNER_LAYERS = "Layers inside Loop and Scan are not ranked. `to-ort --json` lists their loss."


def located(found: Verification, pair: ModelPair, feeds: Values, is_shrunk: bool) -> Verification:
    """The result with its `layer_errors` or its `location`, or with a note on why it has none."""

    def noting(text: str) -> Verification:
        return replace(found, notes=(*found.notes, text))

    if not has_wrong_output(found) and not is_shrunk:
        return noting("No output differs, so nothing is located.")
    report_stage("locating", 0)
    try:
        twins = pair.twins(feeds, is_exact=False)
        if is_shrunk:
            layers = sorted(_layer_errors(twins), key=lambda at: -(at.relative_error or math.inf))
            found = replace(found, layer_errors=tuple(layers))
            if any(node.operation.subgraphs for node in twins.source.graph.nodes):
                return noting(INNER_LAYERS)
            return found if layers else noting("No layer adds more error than rounding.")
        errors = _errors(twins, twins.actual)
        if not (name := _first_to_differ(twins, errors)):
            return noting("No inner value differs, so a saved fusion may be at fault.")
        location = _location(twins, name, _suspect(twins, name), errors[name])
        rules = _rules_behind(pair, twins.source_part(name))
        remedy = " ".join(f"--skip-rule {rule}" for rule in rules)
        return replace(found, location=replace(location, rules=rules, remedy=remedy))
    except ConvertError as error:
        return noting(f"The inner values could not be compared: {error}")


def _errors(twins: Twins, found: Values) -> dict[str, float]:
    """Each twin's relative error, in running order."""
    names = dict.fromkeys([*twins.tensors, *twins.source_names])
    return {n: dot_products(twins.expected[n], found[n]).relative_error for n in names}


def _rounding(twins: Twins, name: str) -> float:
    return HALF_TOLERANCE if any(map(twins.is_half, twins.source_part(name))) else ROUNDING


def _layers(twins: Twins, name: str) -> Iterator[Node]:
    """The nodes of a twin's part that apply weights."""
    for node in twins.source_part(name):
        label = node.operation.label
        operands = node.inputs[: 2 if has(label, Trait.WEIGHS) else int(label == "Gather")]
        if any(x and x not in twins.source.flow.varying for x in operands):
            yield node


def _location(twins: Twins, name: str, node: Node, error: float) -> Location:
    return Location(
        node=name_of(node),
        op_type=node.operation.op_type,
        nodes=tuple(dict.fromkeys(map(name_of, twins.source_part(name)))),
        value=twins.source_names[name].removesuffix(WIDENED),
        relative_error=finite(error),
    )


def _layer_errors(twins: Twins) -> Iterator[Location]:
    """Each part runs on the source's own values, so it inherits no error."""
    for name, error in _errors(twins, twins.run_parts({})).items():
        layers = list(_layers(twins, name))
        if layers and _is_float(twins.expected[name]) and error > _rounding(twins, name):
            flags = " ".join(_keep_float_flag(name_of(node)) for node in layers)
            yield replace(_location(twins, name, layers[0], error), remedy=flags)


def _keep_float_flag(name: str) -> str:
    """The flag is spelled so that it still matches once it has been printed and pasted."""
    if not name.isprintable():
        name = "".join(c if c.isprintable() else "?" for c in glob.escape(name))
    return f"--keep-float{'=' if name.startswith('-') else ' '}{shlex.quote(name)}"


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _first_to_differ(twins: Twins, errors: dict[str, float]) -> str | None:
    """The first twin whose difference lasts to an output. Some are set right again on the way."""
    lasting = set(twins.source.graph.outputs)
    final = max((errors.get(name, 0) for name in lasting), default=0)
    least = SHARE_OF_FINAL * min(final, 1)
    limits = {name: max(_rounding(twins, name) * twins.leeway, least) for name in errors}
    differs = {name: errors[name] >= min(final, limits[name]) for name in errors}
    for node in reversed(twins.converted.flow.nodes):
        if any(name in lasting and differs.get(name, True) for name in node.outputs):
            lasting.update(names_read(node))
    return next((name for name in differs if final and differs[name] and name in lasting), None)


def _suspect(twins: Twins, name: str) -> Node:
    """The first layer of a part that is not proven right, or else its first computing node."""
    part, layers = twins.source_part(name), list(_layers(twins, name))
    if len(layers) > 1:
        flow, right = twins.source.flow, _renamed_values(twins, name)
        cleared = {node for own in right for node in flow.nodes_before(own, twins.source_twins)}
        layers = [node for node in layers if node not in cleared] or layers
    return (layers or [n for n in part if n.operation.label not in KEEPING_VALUES] or part)[0]


def _renamed_values(twins: Twins, name: str) -> Iterator[str]:
    """The values within a part that the converted file has too, renamed and perhaps scaled."""
    source, converted = twins.source, twins.converted
    unmatched = source.tensors.keys() - twins.source_twins
    ours = [n for node in twins.source_part(name) for n in node.outputs if n in unmatched]
    made = (n for node in twins.converted_part(name) for n in node.outputs)
    theirs = [n for n in made if n in converted.tensors]
    expected, actual = source.run(twins.feeds, ours), converted.run(twins.feeds, theirs)
    for own in ours:
        flat = expected[own].ravel()
        cosines = (dot_products(flat, actual[other].ravel()).cosine for other in theirs)
        varies = _is_float(flat) and flat.size > 1 and flat.min() < flat.max()
        if varies and any(abs(cosine) > PARALLEL for cosine in cosines):
            yield own


def _rules_behind(pair: ModelPair, part: list[Node]) -> tuple[str, ...]:
    """A file keeps no record of its rules, so convert the source again in the likely ways."""
    wanted, best, names = _node_keys(pair.converted.graph), LEAST_LIKENESS, set[str]()
    for options in [pair.options] if pair.options_made_file else _likely_options(pair):
        with suppress(ConvertError):
            lowered = lower(read_onnx(pair.original).model, options.target(), options)
            made = _node_keys(lowered.model.graph)
            if (likeness := len(made & wanted) / len(made | wanted)) > best:
                best = likeness
                names = {name for node in part for name in lowered.touched.get(node.index, ())}
        if best == 1:
            break
    return tuple(name for name, rule in RULES.items() if name in names and not rule.is_required)


def _likely_options(pair: ModelPair) -> Iterator[Options]:
    graph = pair.converted.graph
    shapes: dict[str, Any] = {name: shape_of(graph.types.get(name)) for name in graph.inputs}
    fixed = {n: s for n, s in shapes.items() if s is not None and all(type(x) is int for x in s)}
    sized = pair.options._replace(dims=None, shapes=fixed, shares_sizes=True)
    yield sized._replace(optimize=None)
    for level in ("cpu", "standard"):
        for release in (None, RELEASES[-1]):
            yield sized._replace(optimize=level, runtime_version=release)


def _node_keys(graph: Graph) -> set[tuple[str, ...]]:
    """The empty key keeps the likeness of two graphs without nodes defined."""
    return {(node.operation.label, *node.outputs) for node in graph.nodes} | {()}

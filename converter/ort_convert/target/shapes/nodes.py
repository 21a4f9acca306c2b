"""Infer one node. onnx checks it and gives element types, and a shape rule gives the sizes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from math import prod
from typing import Any, NamedTuple

from ort_convert.formats.onnx.numbers import pack_ints
from ort_convert.graph import value_types
from ort_convert.graph.elements import INT32, INT64
from ort_convert.graph.model import MAX_RANK, Node, Tensor
from ort_convert.graph.value_types import Dimension, SequenceType, Shape, TensorType, ValueType
from ort_convert.target.operators import contents
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.contents import Integers, KnownContents
from ort_convert.target.operators.inference import READS_CONSTANTS, infer_outputs, misfit_error
from ort_convert.target.operators.labels import by_label, labels_in
from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.typed_node import TypedNode, Types
from ort_convert.target.shapes import (
    arithmetic,
    layout,
    open_ranks,
    reductions,
    runtime_operators,
    sequences,
    windows,
)
from ort_convert.target.shapes.assumptions import (
    NO_ENDS,
    AssumingType,
    ShapeEnds,
    assumed,
    assuming,
    has_assumption,
    only_assumed,
    proved,
)
from ort_convert.target.shapes.dims import Dims, fixed
from ort_convert.target.shapes.integers import RULES as INTEGER_ROWS
from ort_convert.target.shapes.sizes import MisfitError, SizeAlgebra
from ort_convert.target.shapes.symbolic_node import NOT_KNOWN, SymbolicNode
from ort_convert.target.shapes.symbols import without_symbols
from ort_convert.target.shapes.trusted import TRUSTED

FAMILIES = arithmetic, layout, reductions, runtime_operators, sequences, windows
RULES = by_label({row: rule for family in FAMILIES for row, rule in family.RULES.items()})
INTEGER_RULES = by_label(INTEGER_ROWS)
# Where the rule for one of these has an answer, onnx can find no fault in the shapes.
JUDGED_BY_RULE = set(labels_in(f"{arithmetic.UNARY} {arithmetic.BROADCASTING} Transpose"))
READS_INTEGERS = {*READS_CONSTANTS, *INTEGER_RULES, "ExpandDims", "GroupQueryAttention"}

Constants = Sequence[Tensor | None]
Contents = Sequence[Integers | None]


class Inferred(NamedTuple):
    """Each field has one entry for each output, which is None if that is omitted or not known."""

    types: Types
    integers: Contents


def contents_read(known: KnownContents, node: Node) -> tuple[Constants, Contents]:
    """Look up only the inputs that inference reads, so that equal nodes share their results."""
    op_type = node.operation.op_type
    if op_type not in READS_INTEGERS:
        return (), ()
    constants = tuple(map(known.small, node.inputs)) if op_type in READS_CONSTANTS else ()
    return constants, tuple(map(known.integers, node.inputs))


class NodeInference:
    def __init__(self, release: Releases) -> None:
        self.sizes = SizeAlgebra()
        self.uses_rules = True  # If False, a size counts only where onnx finds it too.
        self._release = release
        self._verdicts: dict[tuple[object, ...], Types] = {}
        self._caches: list[dict[Any, Any]] = []

    def new_cache(self) -> dict[Any, Any]:
        """Make a cache for results of `derive`. It is emptied whenever learnt bounds are undone."""
        self._caches.append({})
        return self._caches[-1]

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """Infer nodes that may not run. What they prove about sizes is forgotten afterwards."""
        kept = len(self.sizes.learnt)
        try:
            yield
        finally:
            if len(self.sizes.learnt) > kept:
                self._forget(kept)

    def give_up_rules(self) -> None:
        self.uses_rules = False
        self._forget(0)

    def _forget(self, kept: int) -> None:
        self.sizes.forget(kept)
        for cache in self._caches:
            cache.clear()

    def named(self, value_type: ValueType) -> ValueType:
        """Give each size that is not known a new symbol."""
        if not isinstance(value_type, TensorType) or None not in (value_type.shape or ()):
            return value_type
        sizes = [self.sizes.fresh() if size is None else size for size in value_type.shape or ()]
        result = TensorType(value_type.element, tuple(sizes))
        return (
            assuming(result, assumed(value_type))
            if isinstance(value_type, AssumingType)
            else result
        )

    def derive(self, schema: Schema, typed: TypedNode) -> Inferred:
        """Sizes that depend on data stay None, so that the result holds for every equal node."""
        node = SymbolicNode(typed, self.sizes, self._release)
        types = self._output_types(schema, node)
        if any(map(has_assumption, node.inputs)):
            types = self._with_assumptions(schema, node, types)
        first, integers = types[0] if types else None, None
        if self.uses_rules and isinstance(first, TensorType):
            if first.shape is None:
                types = [assuming(first, assumed(first), _ends(node)), *types[1:]]
            elif first.element in contents.INTEGER_CODES and node.operation.label in INTEGER_RULES:
                integers = _follow(node, first.element, first.shape)
        return Inferred(types, (integers, *[None] * (len(types) - 1)))

    def _output_types(self, schema: Schema, node: SymbolicNode) -> Types:
        operation, constants = node.operation, node.constants
        inputs = [given and proved(given) for given in node.inputs]
        shapes = self._shapes_by_rule(node)
        if shapes and self.uses_rules:
            # Without symbols, far more nodes look the same to onnx, which is slow.
            simplify = _without_shape if operation.label in JUDGED_BY_RULE else without_symbols
            inputs = [given and simplify(given) for given in inputs]
        elif self.uses_rules and operation.op_type in READS_CONSTANTS:
            constants = list(map(_as_constant, inputs, constants, node.integers))
        verdicts = self._ask_onnx(schema, TypedNode(operation, inputs, node.outputs, constants))
        if operation.label in TRUSTED:
            return verdicts
        pairs = zip(verdicts, [*shapes, *[None] * len(verdicts)], strict=False)
        merge = _merged if self.uses_rules else _agreed
        return [verdict and merge(verdict, shape) for verdict, shape in pairs]

    def _shapes_by_rule(self, node: SymbolicNode) -> list[Shape]:
        label = node.operation.label
        try:
            found = RULES[label](node) if label in RULES else None
        except MisfitError as misfit:
            if not self.uses_rules:
                return []
            raise misfit_error(label, misfit) from None
        except NOT_KNOWN:
            return []
        return [] if found is None else found if isinstance(found, list) else [found]

    def _with_assumptions(self, schema: Schema, node: SymbolicNode, types: Types) -> Types:
        """Infer the node once more, as the runtime will at load. That proves nothing."""
        kept, as_loaded = len(self.sizes.learnt), copy(node)
        as_loaded.inputs = [given and assumed(given) for given in node.inputs]
        try:
            seen = self._output_types(schema, as_loaded)
        finally:
            self.sizes.forget(kept)
        pairs = zip(types, seen, strict=True)
        return [known and assuming(known, other and assumed(other)) for known, other in pairs]

    def _ask_onnx(self, schema: Schema, node: TypedNode) -> Types:
        key = (node.operation, tuple(map(bool, node.outputs)), *node.inputs, *node.constants)
        if (types := self._verdicts.get(key)) is None:
            # The items of a sequence differ in size, so no symbol stands for them all.
            types = self._verdicts[key] = [
                found if found is None or isinstance(found, TensorType) else without_symbols(found)
                for found in infer_outputs(schema, node)
            ]
        return types


def _without_shape(value_type: ValueType) -> ValueType:
    return TensorType(value_type.element) if isinstance(value_type, TensorType) else value_type


def _as_constant(
    found: ValueType | None, constant: Tensor | None, values: Integers | None
) -> Tensor | None:
    if constant is None and values and isinstance(found, TensorType) and found.element == INT64:
        with suppress(LookupError):
            return Tensor("", INT64, tuple(fixed(found.shape or ())), pack_ints(fixed(values)))
    return constant


def _merged(verdict: ValueType, shape: Shape) -> ValueType:
    """Only the rule's sizes count. Where the standard and the kernel disagree, none is claimed."""
    if isinstance(verdict, SequenceType):
        fixed_sizes = shape and tuple(size if isinstance(size, int) else None for size in shape)
        return SequenceType(_merged(verdict.item, fixed_sizes))
    if shape is None or not isinstance(verdict, TensorType):
        return only_assumed(verdict)
    judged = (None,) * len(shape) if verdict.shape is None else verdict.shape
    if len(judged) != len(shape) or len(shape) > MAX_RANK:
        return only_assumed(verdict)
    return TensorType(verdict.element, tuple(map(_merged_size, judged, shape)))


def _merged_size(judged: Dimension, derived: Dimension) -> Dimension:
    if not isinstance(derived, int):
        return derived
    return derived if judged in (None, derived) and 0 <= derived < 2**63 else None


def _agreed(verdict: ValueType, shape: Shape) -> ValueType:
    """Keep only the sizes on which onnx and the rule agree."""
    if not isinstance(verdict, TensorType):
        return only_assumed(verdict)
    return assuming(value_types.either(verdict, TensorType(verdict.element, shape)), verdict)


def _ends(node: SymbolicNode) -> ShapeEnds:
    try:
        return open_ranks.RULES[node.operation.label](node)
    except (*NOT_KNOWN, MisfitError):
        return NO_ENDS


def _follow(node: SymbolicNode, element: int, dims: Dims) -> Integers | None:
    """Compute the contents of a small integer output."""
    try:
        shape = fixed(dims)
        if prod(shape) > contents.MAX_INTEGERS:
            return None
        values = tuple(INTEGER_RULES[node.operation.op_type](node, shape))
    except NOT_KNOWN:
        return None
    bits = 32 if element == INT32 else 64
    values = tuple([value if node.sizes.fits(value, bits) else None for value in values])
    is_empty = bool(values) and values.count(None) == len(values)
    return None if is_empty or len(values) != prod(shape) else values

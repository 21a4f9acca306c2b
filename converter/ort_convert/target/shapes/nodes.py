"""Infer one node. onnx judges it and gives element types; a rule, if there is one, gives sizes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.numbers import pack_ints
from ort_convert.graph.elements import INT32, INT64
from ort_convert.graph.model import MAX_RANK, Operation, Tensor
from ort_convert.graph.value_types import (
    Dimension,
    SequenceType,
    Shape,
    TensorType,
    ValueType,
    either,
    shape_of,
)
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.inference import MISFIT, READS_CONSTANTS, Types, infer_outputs
from ort_convert.target.operators.releases import Releases
from ort_convert.target.shapes import (
    arithmetic,
    attention,
    layout,
    open_ranks,
    reductions,
    runtime_operators,
    sequences,
    signals,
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
from ort_convert.target.shapes.contents import INTEGER_CODES, MAX_INTEGERS, Integers, KnownContents
from ort_convert.target.shapes.integers import RULES as INTEGER_RULES
from ort_convert.target.shapes.sizes import MisfitError, SizeAlgebra
from ort_convert.target.shapes.symbolic_node import NOT_KNOWN, Rule, SymbolicNode, fixed
from ort_convert.target.shapes.symbols import without_symbols
from ort_convert.target.shapes.trusted import TRUSTED

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **attention.RULES,
    **layout.RULES,
    **reductions.RULES,
    **runtime_operators.RULES,
    **sequences.RULES,
    **signals.RULES,
    **windows.RULES,
}
JUDGED_BY_RULE = {*arithmetic.ELEMENTWISE, "Transpose"}  # onnx only tells their element types.
READS_INTEGERS = {*READS_CONSTANTS, *INTEGER_RULES, "ExpandDims", "GroupQueryAttention"}

Constants = Sequence[Tensor | None]
Contents = Sequence[Integers | None]


class Inferred(NamedTuple):
    """One entry per output: None where it is omitted or not known."""

    types: Types
    integers: Contents


def contents(
    known: KnownContents, operation: Operation, names: Sequence[str]
) -> tuple[Constants, Contents]:
    """What inference reads of a node's inputs. No more, so that equal nodes share their result."""
    if operation.op_type not in READS_INTEGERS:
        return (), ()
    constants = tuple(map(known.small, names)) if operation.op_type in READS_CONSTANTS else ()
    return constants, tuple(map(known.integers, names))


def has_gaps(types: Types) -> bool:
    return any(None in (shape_of(found) or ()) for found in types)


class NodeInference:
    def __init__(self, release: Releases) -> None:
        self.sizes = SizeAlgebra()
        self.uses_rules = True  # Without them, only what onnx finds too is known.
        self._release = release
        self._verdicts: dict[tuple[object, ...], Types] = {}
        self._caches: list[dict[Any, Any]] = []

    def new_cache(self) -> dict[Any, Any]:
        """For results of `derive`. It is emptied when they may rest on what no longer holds."""
        self._caches.append({})
        return self._caches[-1]

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """For nodes that may not run: what they prove about sizes is forgotten afterwards."""
        kept = len(self.sizes.learnt)
        try:
            yield
        finally:
            if len(self.sizes.learnt) > kept:
                self.sizes.forget(kept)
                self._empty_caches()

    def give_up_rules(self) -> None:
        self.uses_rules = False
        self.sizes.forget(0)
        self._empty_caches()

    def _empty_caches(self) -> None:
        for cache in self._caches:
            cache.clear()

    def named(self, value_type: ValueType) -> ValueType:
        """With a new symbol for each size that is not known."""
        if not isinstance(value_type, TensorType) or None not in (value_type.shape or ()):
            return value_type
        sizes = [self.sizes.fresh() if size is None else size for size in value_type.shape or ()]
        result = TensorType(value_type.element, tuple(sizes))
        return (
            assuming(result, assumed(value_type))
            if isinstance(value_type, AssumingType)
            else result
        )

    def derive(
        self,
        schema: Schema,
        operation: Operation,
        inputs: Types,
        constants: Constants,
        integers: Contents,
        outputs: Sequence[str],
    ) -> Inferred:
        """Sizes that depend on data stay None, so that the result holds for every equal node."""
        node = SymbolicNode(
            self.sizes, self._release, operation, inputs, constants, integers, len(outputs)
        )
        types = self._output_types(schema, node, outputs)
        if any(map(has_assumption, inputs)):
            types = self._with_doubts(schema, node, outputs, types)
        first, unknown = types[0] if types else None, (None,) * len(outputs)
        if self.uses_rules and isinstance(first, TensorType) and first.shape is None:
            types = [assuming(first, assumed(first), _ends(node)), *types[1:]]
        is_followed = self.uses_rules and operation.label in INTEGER_RULES
        if is_followed and isinstance(first, TensorType) and first.element in INTEGER_CODES:
            return Inferred(types, (_follow(node, first), *unknown[1:]))
        return Inferred(types, unknown)

    def _output_types(self, schema: Schema, node: SymbolicNode, outputs: Sequence[str]) -> Types:
        operation, constants = node.operation, node.constants
        inputs = [given and proved(given) for given in node.inputs]
        shapes = self._shapes_by_rule(node)
        if shapes and self.uses_rules:
            # Without symbols, far more nodes look the same to onnx, which is slow.
            simplify = _without_shape if operation.label in JUDGED_BY_RULE else without_symbols
            inputs = [given and simplify(given) for given in inputs]
        elif self.uses_rules and operation.op_type in READS_CONSTANTS:
            constants = list(map(_as_constant, inputs, constants, node.integers))
        verdicts = self._ask_onnx(schema, operation, inputs, constants, outputs)
        if operation.label in TRUSTED:
            return verdicts
        pairs = zip(verdicts, [*shapes, *[None] * len(outputs)], strict=False)
        merge = _merged if self.uses_rules else _agreed
        return [verdict and merge(verdict, shape) for verdict, shape in pairs]

    def _shapes_by_rule(self, node: SymbolicNode) -> list[Shape]:
        label = node.operation.label
        try:
            found = RULES[label](node) if label in RULES else None
        except MisfitError as misfit:
            if not self.uses_rules:
                return []
            raise InvalidModelError(
                f"{label} {MISFIT}: {misfit}. Fix the node, or export it again."
            ) from None
        except NOT_KNOWN:
            return []
        return [] if found is None else found if isinstance(found, list) else [found]

    def _with_doubts(
        self, schema: Schema, node: SymbolicNode, outputs: Sequence[str], types: Types
    ) -> Types:
        """Judge the node as the runtime will, too. That proves nothing."""
        kept = len(self.sizes.learnt)
        try:
            as_assumed = node.with_inputs([given and assumed(given) for given in node.inputs])
            seen = self._output_types(schema, as_assumed, outputs)
        finally:
            self.sizes.forget(kept)
        pairs = zip(types, seen, strict=True)
        return [known and assuming(known, other and assumed(other)) for known, other in pairs]

    def _ask_onnx(
        self,
        schema: Schema,
        operation: Operation,
        inputs: Types,
        constants: Constants,
        outputs: Sequence[str],
    ) -> Types:
        key = (operation, tuple(map(bool, outputs)), *inputs, *constants)
        types = self._verdicts.get(key)
        if types is None:
            found = infer_outputs(schema, operation, inputs, constants, outputs)
            # The items of a sequence differ in size, so no symbol stands for them all.
            types = [
                t if t is None or isinstance(t, TensorType) else without_symbols(t) for t in found
            ]
            self._verdicts[key] = types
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
    if not isinstance(verdict, TensorType):
        return only_assumed(verdict)
    return assuming(either(verdict, TensorType(verdict.element, shape)), verdict)


def _ends(node: SymbolicNode) -> ShapeEnds:
    try:
        return open_ranks.RULES[node.operation.label](node)
    except (*NOT_KNOWN, MisfitError):
        return NO_ENDS


def _fits(sizes: SizeAlgebra, value: Dimension, element: int) -> bool:
    bits = 32 if element == INT32 else 64
    if isinstance(value, str):
        return sizes.fits(value, bits)
    return value is not None and -(2 ** (bits - 1)) <= value < 2 ** (bits - 1)


def _follow(node: SymbolicNode, output: TensorType) -> Integers | None:
    if output.shape is None:
        return None
    try:
        shape = fixed(output.shape)
        if prod(shape) > MAX_INTEGERS:
            return None
        values = tuple(INTEGER_RULES[node.operation.op_type](node, shape))
    except NOT_KNOWN:
        return None
    values = tuple([v if _fits(node.sizes, v, output.element) else None for v in values])
    is_empty = bool(values) and values.count(None) == len(values)
    return None if is_empty or len(values) != prod(shape) else values

"""What a rule is, and the emitter that it writes with."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.backends import check_exchange, refusal, removed_nodes
from ort_convert.passes.optimizing.context import CPU, GPU, STANDARD, Context, Policy
from ort_convert.passes.optimizing.lenient_view import LenientView, other_readers
from ort_convert.passes.optimizing.weights import checked
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import OWN_BRANCH, Emitter
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.target.faults import faults_of
from ort_convert.target.faults.fault import KernelFault
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.releases import ALL_RELEASES, NEWEST_RELEASE, NO_RELEASES
from ort_convert.target.operators.signatures import Signature
from ort_convert.target.operators.traits import Trait, has
from ort_convert.target.operators.typed_node import TypedNode

__all__ = ["CPU", "GPU", "Rewriter", "Stage", "rule"]  # What a module of rules imports.

ANY_OPERATOR = "*"
T = TypeVar("T")


class Stage(Enum):
    """What a rule is for. `driver.STAGES` has the order."""

    SIMPLIFY = auto()
    SHARE = auto()
    RECOGNIZE = auto()
    QUANTIZE = auto()
    FOLD = auto()
    FUSE = auto()
    LAY_OUT = auto()
    ADAPT = auto()


class Setback(NamedTuple):
    """Why a rule has given up on a node that it recognised."""

    text: str
    cause: Cause
    release: str | None = None  # The first release that has every kernel that the rule tried.


class Rewriter(Emitter):
    """An emitter limited to what the level allows and every targeted release computes rightly."""

    def __init__(self, graph: Editor, node: Node, context: Context) -> None:
        super().__init__(graph, node)
        self.context = context
        self.policy, self.rounding, self.tags, self.budget, self.cache, _ = context
        self.is_for_cpu = self.policy.level == CPU
        self.target = self.policy.target
        self.releases = self.policy.releases
        self.reason: Setback | None = None  # Why the rule at work has given up, if known.
        self.is_exact = False  # Whether the rule at work changes no bit of a float.
        self.is_required = False  # Whether the file would not load without that rule.
        self.later_releases = NO_RELEASES  # The releases that have the kernels that rule lacked.
        self._inherited: list[KernelFault] = []

    def admit(self, node: Node, schema: Schema, signature: Signature) -> None:
        draft, operation = self.graph.draft, node.operation
        if not (self.is_for_cpu or schema.standard or operation.label == self.node.operation.label):
            raise NotExpressibleError(f"{operation.label} is no standard operator", Cause.LEVEL)
        releases = draft.kernel_releases(operation, signature)
        keeps_float16 = self.target.allow_unsupported or self.policy.keeps_float16
        if keeps_float16 and (self.target.is_gpu or not self.is_for_cpu) and not releases:
            releases = draft.kernel_releases(operation, signature.widened())
        lack = f"has no kernel for {operation.label} as {signature}"
        for fault in self._faults(node):
            if fault.releases & self.releases & releases and fault not in self._inherited:
                releases -= fault.releases
                lack = f"cannot compute {operation.label} {fault.condition}"
        if lacking := self.releases - releases:
            if releases & NEWEST_RELEASE:
                self.later_releases = (self.later_releases or ALL_RELEASES) & releases.unbroken()
            cause = Cause.RELEASE if releases & NEWEST_RELEASE else Cause.OTHER
            raise NotExpressibleError(f"ONNX Runtime {lacking.newest} {lack}", cause)
        build = self.policy.build if self.policy.heeds_build and not self.is_required else None
        if build and self.unfolded([node]) and not build.takes(self, [node]):
            raise refusal(build, node)

    def unfolded(self, nodes: list[Node]) -> list[Node]:
        """These nodes, less those that only move a constant and so will fold."""

        def folds(node: Node) -> bool:
            is_moving = node.operation.label in ("Reshape", "Slice", "Transpose")
            return is_moving and all(map(self.constant_of, filter(None, node.inputs)))

        return [node for node in nodes if self.policy.is_last or not folds(node)]

    def require(self, found: T | None, reason: str, cause: Cause = Cause.OTHER) -> T:
        """Give up if `found` is None or False. Users see the reason, so match the pattern first."""
        if found is None or found is False:
            raise NotExpressibleError(reason, cause)
        return found

    @property
    def is_in_own_branch(self) -> bool:
        """Whether the node lies in an If that a rule has written."""
        return self.graph.graph.name == OWN_BRANCH

    def require_readers(self, name: str, count: int = 1) -> None:
        """Give up unless the value has only `count` readers, which are the pattern's own nodes."""
        if self.graph.use_count(name) != count:
            raise other_readers(self.graph, name)

    def require_depth(self, *axes: tuple[str, int]) -> None:
        """Give up unless one of these axes, which a product sums over, is surely not empty."""
        sizes = (self.graph.size(name, axis) for name, axis in axes)
        has_depth = any(map(self.graph.is_positive, sizes))
        self.require(has_depth, "the axis that is summed may be empty", Cause.OPEN_SIZE)

    def match(self, find: Callable[[Editor], T]) -> T:
        """What `find` sees in the graph, which it may only read. If it fails just because of a
        second reader or an overridable weight, give up with that reason."""
        found = find(self.graph)
        if not found and self.policy.explains:
            view = LenientView(self.graph)
            if find(view) and view.obstacle:
                raise view.obstacle
        return found

    def give_up(self, error: NotExpressibleError) -> bool:
        """Keep the error's reason for the user, unless the pattern was simply absent."""
        if not isinstance(error, NoMatchError):
            self.reason = Setback(str(error), error.cause, self.later_releases.oldest)
        return False

    def either(self, first: Callable[[], str], second: Callable[[], str]) -> str:
        """Draft `first`, or else `second`. Both are as fast, so no later release is advised."""
        later = self.later_releases
        try:
            return first()
        except NotExpressibleError:
            result = second()
        self.later_releases = later
        return result

    def emit_like(
        self, node: Node, *inputs: str, label: str = "", count: int = 0, **changes: Any
    ) -> list[str]:
        """Draft a node with the operator, attributes and output count of `node`, unless given."""
        attributes = {a.name: a for a in node.operation.attributes} | changes
        label = label or node.operation.label
        return self.emit(label, inputs, attributes, count or len(node.outputs))

    def again(self, node: Node, *inputs: str, **changes: Any) -> str:
        """Like `emit_like` for one output, but the new node may keep the old one's faults."""
        self._inherited = self._faults(node)  # The model has these faults with or without the rule.
        try:
            (result,) = self.emit_like(node, *inputs, count=1, **changes)
            self._nodes[-1].name = node.name * has(node.operation.label, Trait.WEIGHS)
            return result
        finally:
            self._inherited = []

    def checked_like(self, exact: Array | float, other: str) -> str:
        """Draft a constant in the type of `other`, and give up if that type cannot hold it."""
        return self.like(checked(exact, self.element(other)), other)

    def is_shared(self, name: str, weights: Tensor) -> bool:
        """Whether another node of this graph, or another initializer, has these weights."""
        return self.graph.use_count(name) > 1 or weights.payload in self.tags.tied

    def commit(self, results: Mapping[str, str]) -> bool:
        if not self.is_exact:
            self.check_rounding(*results)
        self._check_providers(results)
        made = [name for node in self._nodes for name in node.outputs]
        self.rounding.follow(self.graph, list(results), made)
        return self.change(results)

    def _check_providers(self, results: Mapping[str, str]) -> None:
        if self.policy.providers and self._nodes and not self.is_required:
            staying = self.unfolded(self.drafted_for(read := set(results.values())))
            for provider in self.policy.providers if staying else ():
                check_exchange(self, provider, removed_nodes(self.graph, results, read), staying)

    def change(self, results: Mapping[str, str]) -> bool:
        return super().commit(results)

    def check_rounding(self, *names: str) -> None:
        """Give up if the last bit of one of these values matters."""
        if any(self.rounding.is_delicate(self.graph, name) for name in names):
            raise NotExpressibleError(
                "a change in rounding would reach an operator that jumps, such as Floor or Less",
                Cause.ROUNDING,
            )

    def _faults(self, node: Node) -> list[KernelFault]:
        use = TypedNode.of(node.operation, node.inputs, self.type_of, self.constant_of)
        return faults_of(use, self.target.platform)


class Rehearsal(Rewriter):
    """A rewriter that notes what a rule would write, and leaves the graph as it is."""

    written: list[Node]
    replaced: list[str]

    def change(self, results: Mapping[str, str]) -> bool:
        self.written, self.replaced = self._nodes, list(results)
        return True


Apply = Callable[[Rewriter, Node], bool]


class Rule(NamedTuple):
    name: str
    labels: tuple[str, ...]  # The operators that the rule starts from.
    level: str
    stage: Stage
    function: Apply
    is_exact: bool
    is_required: bool
    when: Callable[[Editor, Node], object] | None
    serves_gpu: bool

    def serves(self, policy: Policy) -> bool:
        if self.level == STANDARD or policy.level == STANDARD:
            return self.level == STANDARD
        return self.serves_gpu if policy.target.is_gpu else self.level == CPU

    @property
    def summary(self) -> str:
        """The graph before and after, in one line."""
        return (self.function.__doc__ or "").partition("\n")[0]

    def apply(self, g: Rewriter, node: Node) -> bool:
        g.is_exact, g.later_releases, g.reason = self.is_exact, NO_RELEASES, None
        g.is_required = self.is_required
        try:
            return self.function(g, node)
        except NotExpressibleError as error:
            return g.give_up(error)


RULES: dict[str, Rule] = {}


def rule(
    *labels: str,
    stage: Stage,
    level: str = STANDARD,
    exact: bool = False,
    required: bool = False,
    when: Callable[[Editor, Node], object] | None = None,
    gpu: bool = False,
) -> Callable[[Apply], Apply]:
    """Register a rule: a function that returns whether it has rewritten the node.

    Its docstring opens with the graph before and after, joined by an arrow. Where its pattern is
    absent it returns False or raises NoMatchError: any other error is a reason that users see.

    Args:
        exact: The rule changes no bit of a float, only reorders a layer's sum as kernels may, or
            turns a QDQ group to integers. Other rules are kept from values whose last bit matters.
        required: The file would not load without the rule, so it cannot be skipped.
        when: A quick first test, for a rule that meets most nodes and fits few.
        gpu: The rule is of level `cpu`, and suits a GPU too.
    """

    def register(function: Apply) -> Apply:
        name = function.__name__
        RULES[name] = Rule(
            name, labels, level, stage, function, exact, required, when, gpu or level == GPU
        )
        return function

    return register

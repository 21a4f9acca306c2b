"""What a rule is, and the emitter that it writes with."""

from collections.abc import Callable, Hashable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from ort_convert.graph.model import Node
from ort_convert.graph.streams.payloads import Payload
from ort_convert.passes.optimizing.near_misses import Lenient, other_readers
from ort_convert.passes.optimizing.rounding import Rounding
from ort_convert.passes.optimizing.takers import (
    build_of,
    check_exchange,
    going,
    providers_of,
    refusal,
)
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import OWN_BRANCH, Emitter
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.kernel_faults import Fault, Use, faults_of
from ort_convert.target.operators.releases import (
    ALL_RELEASES,
    NEWEST_RELEASE,
    NO_RELEASES,
    Releases,
)
from ort_convert.target.operators.signatures import Signature
from ort_convert.target.operators.traits import Trait, has
from ort_convert.target.target import Target

STANDARD, CPU = "standard", "cpu"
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


class Heed(Enum):
    """How rules treat the kernels that a reduced build lacks."""

    NEVER = auto()  # For a build that was made from such a file, and lacks only the steps to it.
    ALWAYS = auto()
    UNLESS_LACKING = auto()  # A rule may write one in place of another.


class Settings(NamedTuple):
    level: str
    target: Target
    releases: Releases  # All of these must run what a rule writes.
    skip_rules: frozenset[str] = frozenset()
    on_progress: Callable[[float], None] | None = None  # Gets the share of the work that is done.
    will_shrink: bool = False  # Whether the weights get fewer bits afterwards.
    heeds_build: Heed = Heed.ALWAYS
    casts_plainly: bool = False  # For a build that has only the types of the plain file.

    @property
    def spares_float16(self) -> bool:
        """Whether casts come after the rules, and only where the provider refuses a node."""
        return self.target.provider_keeps_float16 and not self.casts_plainly


class Reason(NamedTuple):
    text: str
    cause: Cause
    release: str | None = None


class Run:
    """What rules remember while one model is optimised."""

    rounding: Rounding

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tied: set[Payload] = set()  # Payloads that several initializers have.
        self.only_records = False  # Whether rules are rehearsed, for saved fusions.
        self.is_last = False  # Whether no rule will come after, to fold what is written.
        self.growth = 0  # The bytes by which folding has grown the constants.
        self.paid: set[Node] = set()  # Folds to come, whose growth is counted already.
        self.weight_bytes = 0
        self.exported: set[tuple[int, str]] = set()  # The `origin` of each node of the source.
        target = settings.target
        # From float16, once and for all runs. A provider wants its weights constant.
        self.widens_weights = settings.level == CPU or bool(target.provider)
        self.widens_weights &= not settings.spares_float16
        self.providers = providers_of(target, is_for_any=settings.level != CPU)
        self.build = build_of(target.build) if target.build else None
        self.heeds_build = settings.heeds_build
        self.rounded_products: set[Node] = set()  # Those whose input the runtime rounds to bytes.
        self.shapes_are_stale = False  # Whether inferring them again would find more.
        self.memo: dict[Hashable, Any] = {}  # Results on payloads, so tied weights stay tied.
        self.seen: dict[Hashable, Node] = {}  # Of the current sweep.


def origin(node: Node) -> tuple[int, str]:
    """It stays while a node is written again, and differs for others that a rule adds."""
    return node.index, node.operation.label


class Rewriter(Emitter):
    """Writes only what the level allows and every targeted release computes rightly."""

    def __init__(self, graph: Editor, node: Node, run: Run) -> None:
        super().__init__(graph, node)
        self.run = run
        self.is_for_cpu = run.settings.level == CPU
        self.target = run.settings.target
        self.releases = run.settings.releases
        self.reason: Reason | None = None  # Why the rule at work has given up, if it said.
        self.is_exact = False  # Whether the rule at work changes no bit of a float.
        self.is_required = False  # Whether the file would not load without that rule.
        self.later_releases = NO_RELEASES  # Those that have a kernel which it was refused.
        self._inherited: list[Fault] = []

    def admit(self, node: Node, schema: Schema, signature: Signature) -> None:
        draft, operation = self.graph.draft, node.operation
        if not (self.is_for_cpu or schema.standard or operation.label == self.node.operation.label):
            raise NotExpressibleError(f"{operation.label} is no standard operator", Cause.LEVEL)
        releases = draft.kernel_releases(operation, signature)
        keeps_float16 = self.target.allow_unsupported or self.run.settings.spares_float16
        if keeps_float16 and not self.is_for_cpu and not releases:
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
        build, is_strict = self.run.build, self.run.heeds_build is Heed.ALWAYS
        is_strict = is_strict and not self.is_required
        if build and is_strict and self.staying([node]) and not build.takes(self, [node]):
            raise refusal(build, node)

    def staying(self, nodes: list[Node]) -> list[Node]:
        """Not those that only move a constant, which will fold."""

        def folds(node: Node) -> bool:
            is_moving = node.operation.label in ("Reshape", "Slice", "Transpose")
            return is_moving and all(map(self.constant_of, filter(None, node.inputs)))

        return [node for node in nodes if self.run.is_last or not folds(node)]

    def require(self, found: T | None, reason: str, cause: Cause = Cause.OTHER) -> T:
        """Give up unless this is there, or true. The reason is for the user, so ask only once the
        pattern is recognised."""
        if found is None or found is False:
            raise NotExpressibleError(reason, cause)
        return found

    @property
    def is_in_own_branch(self) -> bool:
        """Whether the node lies in an If that a rule has written."""
        return self.graph.graph.name == OWN_BRANCH

    def require_readers(self, name: str, count: int = 1) -> None:
        """Give up unless the pattern's own nodes, so many of them, are all that read the value."""
        if self.graph.use_count(name) != count:
            raise other_readers(self.graph, name)

    def require_depth(self, *axes: tuple[str, int]) -> None:
        """Give up unless a product has something to sum, as one of these values' axes shows."""
        sizes = (self.graph.size(name, axis) for name, axis in axes)
        has_depth = any(map(self.graph.draft.shapes.is_positive, sizes))
        self.require(has_depth, "the axis that is summed may be empty", Cause.OPEN_SIZE)

    def match(self, find: Callable[[Editor], T]) -> T:
        """What `find` sees in the graph, which it may only read. If it fails just because of a
        second reader or an overridable weight, give up with that reason."""
        found = find(self.graph)
        if not found:
            view = Lenient(self.graph)
            if find(view) and view.obstacle:
                raise view.obstacle
        return found

    def give_up(self, error: NotExpressibleError) -> bool:
        """Keep the reason, if it is one for the user."""
        if not isinstance(error, NoMatchError):
            self.reason = Reason(str(error), error.cause, self.later_releases.oldest)
        return False

    def either(self, first: Callable[[], str], second: Callable[[], str]) -> str:
        """One of two ways that are equally fast, so that a later release gains nothing."""
        later = self.later_releases
        try:
            return first()
        except NotExpressibleError:
            result = second()
        self.later_releases = later
        return result

    def again(self, node: Node, *inputs: str, label: str = "", **changes: Any) -> str:
        """A node's operation on other inputs, as another operator or with other attributes."""
        attributes = {a.name: a for a in node.operation.attributes} | changes
        self._inherited = self._faults(node)  # The model has these with or without the rule.
        try:
            (result, *_) = self.emit(label or node.operation.label, inputs, attributes)
            self._nodes[-1].name = node.name * has(node.operation.label, Trait.WEIGHS)
            return result
        finally:
            self._inherited = []

    def commit(self, results: Mapping[str, str]) -> bool:
        if not self.is_exact:
            self.check_rounding(*results)
        self._check_takers(results)
        made = [name for node in self._nodes for name in node.outputs]
        self.run.rounding.follow(self.graph, list(results), made)
        return self.change(results)

    def _check_takers(self, results: Mapping[str, str]) -> None:
        takers = list(self.run.providers)
        if self.run.build and self.run.heeds_build is Heed.UNLESS_LACKING:
            takers.append(self.run.build)
        if takers and self._nodes and not self.is_required:
            staying = self.staying(self.drafted_for(read := set(results.values())))
            for taker in takers if staying else ():
                check_exchange(self, taker, going(self.graph, results, read), staying)

    def change(self, results: Mapping[str, str]) -> bool:
        return super().commit(results)

    def check_rounding(self, *names: str) -> None:
        """Give up if the last bit of one of these values matters."""
        if any(self.run.rounding.is_delicate(self.graph, name) for name in names):
            raise NotExpressibleError(
                "a change in rounding would reach an operator that jumps, such as Floor or Less",
                Cause.ROUNDING,
            )

    def _faults(self, node: Node) -> list[Fault]:
        use = Use(node.operation, node.inputs, self.type_of, self.constant_of)
        return faults_of(use, self.target.platform)


class Rehearsal(Rewriter):
    """Keeps what a rule would write, and leaves the graph as it is."""

    written: list[Node]
    replaced: list[str]

    def change(self, results: Mapping[str, str]) -> bool:
        self.written, self.replaced = self._nodes, list(results)
        return True


Apply = Callable[[Rewriter, Node], bool]


class Rule(NamedTuple):
    name: str
    labels: tuple[str, ...]  # The operators that it starts from.
    level: str
    stage: Stage
    function: Apply
    is_exact: bool
    is_required: bool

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
    *labels: str, stage: Stage, level: str = STANDARD, exact: bool = False, required: bool = False
) -> Callable[[Apply], Apply]:
    """List a function that returns whether it has rewritten the node, or raises if it cannot.

    Its docstring opens with the graph before and after, joined by an arrow. Where its pattern is
    absent it returns False or raises NoMatchError: any other error is a reason that users see.

    Args:
        exact: It changes no bit of a float, or only the order of a layer's sum, which kernels are
            free in; or it is a QDQ group's step to integers. Any other rule is kept from values
            whose last bit matters.
        required: The file would not load without it, so it cannot be skipped.
    """

    def register(function: Apply) -> Apply:
        name = function.__name__
        RULES[name] = Rule(name, labels, level, stage, function, exact, required)
        return function

    return register

"""What a rule is, and the emitter that it writes with."""

from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

from ort_convert.graph.model import Node, Operation
from ort_convert.operators.catalogue import Schema
from ort_convert.operators.signatures import Signature
from ort_convert.rewriting.editor import Editor
from ort_convert.rewriting.emitter import Emitter, NotExpressibleError
from ort_convert.streams.payloads import Payload

STANDARD, CPU = "standard", "cpu"
ANY_OPERATOR = "*"


class Stage(Enum):
    """In running order. An earlier stage sees patterns that a later one would take apart."""

    SIMPLIFY = auto()  # These rules also run in each later stage.
    SHARE = auto()  # One sweep in running order, after simplifying and again at the end.
    RECOGNIZE = auto()
    QUANTIZE = auto()
    FOLD = auto()
    FUSE = auto()
    LAY_OUT = auto()


class Settings(NamedTuple):
    level: str
    skip_rules: frozenset[str] = frozenset()
    target_platform: str | None = None
    casts_follow: bool = False  # Whether float16 gets its casts after the optimiser.
    on_progress: Callable[[float], None] | None = None  # Gets the share of the work that is done.


class Run:
    """What rules remember while one model is optimised."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tied: set[Payload] = set()  # Payloads that several initializers have.
        self.only_records = False  # Whether rules are rehearsed, for saved fusions.
        self.growth = 0  # The bytes by which folding has grown the constants.
        self.shapes_are_stale = False  # Whether inferring them again would find more.
        self.memo: dict[Hashable, Any] = {}  # Results on payloads, so tied weights stay tied.
        self.seen: dict[Hashable, Node] = {}  # Of the current sweep.


class Rewriter(Emitter):
    """Writes only what the level allows and the targeted release has a kernel for."""

    def __init__(self, graph: Editor, node: Node, run: Run) -> None:
        super().__init__(graph, node)
        self.run = run
        self.is_for_cpu = run.settings.level == CPU

    def admit(self, schema: Schema, operation: Operation, signature: Signature) -> None:
        draft = self.graph.draft
        if not (self.is_for_cpu or schema.standard or self._is_in_use(operation)):
            raise NotExpressibleError(f"{operation.label} is no standard operator")
        # At `standard`, the casts that float16 needs on the CPU come later.
        if not draft.has_kernel(operation, signature) and (
            self.is_for_cpu or not draft.has_kernel(operation, signature.widened())
        ):
            raise NotExpressibleError(f"there is no kernel for {operation.label} as {signature}")

    def again(self, node: Node, *inputs: str, label: str = "", **changes: Any) -> str:
        """A node's operation on other inputs, as another operator or with other attributes."""
        attributes = {a.name: a for a in node.operation.attributes} | changes
        return self.emit(label or node.operation.label, inputs, attributes)[0]

    def _is_in_use(self, operation: Operation) -> bool:
        return operation.label == self.node.operation.label


Apply = Callable[[Rewriter, Node], bool]


class Rule(NamedTuple):
    name: str
    labels: tuple[str, ...]  # The operators that it starts from.
    level: str
    stage: Stage
    apply: Apply


RULES: dict[str, Rule] = {}


def rule(*labels: str, stage: Stage, level: str = STANDARD) -> Callable[[Apply], Apply]:
    """List a function that returns whether it has rewritten the node, or raises if it cannot."""

    def register(apply: Apply) -> Apply:
        RULES[apply.__name__] = Rule(apply.__name__, labels, level, stage, apply)
        return apply

    return register

"""What rules are told about a conversion, and what they may note down for each other."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import Payload
from ort_convert.passes.optimizing.backends import Backend
from ort_convert.passes.optimizing.rounding_guard import RoundingGuard
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.releases import Releases
from ort_convert.target.target import Target

STANDARD, CPU = "standard", "cpu"
GPU = "webgpu"  # The level of a rule that only a GPU gets, in place of most rules of `cpu`.
T = TypeVar("T")
Origin = tuple[int, str]


class Policy(NamedTuple):
    """What the rules may write. No rule changes it."""

    level: str
    target: Target
    releases: Releases  # Each of these releases must run what a rule writes.
    skip_rules: frozenset[str] = frozenset()
    providers: tuple[Backend, ...] = ()  # A rule may take no work from these providers.
    build: Backend | None = None
    heeds_build: bool = True  # Whether a rule may write only kernels that the build has.
    keeps_float16: bool = False  # Whether casts come after the rules, where a provider needs them.
    widens_weights: bool = False  # Whether float16 weights are stored as float32.
    will_shrink: bool = False  # Whether the weights get fewer bits afterwards.
    explains: bool = False  # Whether to find out why a pattern just failed to match.
    only_records: bool = False  # Whether rules are rehearsed, for saved fusions.
    is_last: bool = False  # Whether no later rule will fold the nodes that are written.


def origin(node: Node) -> Origin:
    """A key that stays when a node is written again, and differs for nodes that a rule adds."""
    return node.index, node.operation.label


class Tags:
    """Facts about particular nodes and weights."""

    def __init__(self) -> None:
        self.exported: set[Origin] = set()  # The nodes of the source.
        self.may_round_input: set[Node] = set()  # Products whose input the runtime rounds to bytes.
        self.tied: set[Payload] = set()  # Payloads that several initializers have.
        self.by_columns: dict[Hashable, Tensor] = {}  # Tables that a product stores transposed.
        self.packed: dict[Hashable, list[Payload]] = {}  # Packed weights, by their kind and size.


class FoldingBudget:
    def __init__(self) -> None:
        self.weight_bytes = 0
        self.growth = 0  # The bytes by which folding has grown the constants.
        self.paid: set[Node] = set()  # Folds to come, whose growth is counted already.
        self.readings: Counter[Payload] = Counter()


class Cache(dict[Hashable, Any]):
    """Results computed from weights. Equal requests get one payload, so tied weights stay tied."""

    def result(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self:
            self[key] = compute()
        found: T = self[key]
        return found

    def derive(self, function: Callable[..., T], tensor: Tensor, *arguments: Hashable) -> T:
        """Call `function(tensor, *arguments)` once for all tensors of this payload and type."""
        key = (function, tensor.payload, tensor.type, *arguments)
        return self.result(key, lambda: function(tensor, *arguments))


class Context(NamedTuple):
    policy: Policy
    rounding: RoundingGuard
    tags: Tags
    budget: FoldingBudget
    cache: Cache
    first_of: dict[Hashable, Node]  # The first node of this stage that computes each thing.

    @classmethod
    def fresh(cls, policy: Policy, root: Editor) -> "Context":
        return cls(policy, RoundingGuard(root), Tags(), FoldingBudget(), Cache(), {})

"""A model between its stages: every value is typed, and nothing is wired yet."""

from collections.abc import Callable

from ort_convert.graph.model import Model, Operation
from ort_convert.operators.catalogue import Schema, find_schema
from ort_convert.operators.releases import Releases
from ort_convert.operators.signatures import Signature, kernel_releases, resolver_entry


class Draft:
    """What all editors of one model share."""

    def __init__(self, model: Model, release: Releases, fresh_name: Callable[[str], str]) -> None:
        self.model = model
        self.release = release
        self.fresh_name = fresh_name
        self.warnings: list[str] = []
        self._kernels: dict[tuple[Operation, Signature], bool] = {}

    def schema(self, op_type: str, domain: str = "") -> Schema | None:
        """The runtime's own domains have one version, and wiring imports them."""
        return find_schema(domain, op_type, self.model.opsets.get(domain, 1), self.release)

    def has_kernel(self, operation: Operation, signature: Signature) -> bool:
        key = (operation, signature)
        if key not in self._kernels:
            schema = self.schema(operation.op_type, operation.domain)
            self._kernels[key] = schema is not None and bool(
                kernel_releases(operation, signature, resolver_entry(schema)) & self.release
            )
        return self._kernels[key]

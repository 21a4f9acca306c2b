"""What compression has decided for each weight. It is plain data, and changes no graph."""

from enum import Enum
from typing import NamedTuple

from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import Tensor
from ort_convert.passes.compressing.names import Names
from ort_convert.passes.compressing.rounding import Rounded
from ort_convert.passes.compressing.uses import WeightUse
from ort_convert.results import StoredWeight
from ort_convert.target.operators.releases import Releases


class Form(Enum):
    """How a weight is stored and read. The value starts with the type that the user sees."""

    NIBBLES = "int4 in blocks"
    MULTIPLIED_BYTES = "int8 for integer products"
    EXPANDED_BYTES = "int8, expanded in each run"
    STRIPS = "float16 in strips"
    HALVES = "float16, widened in each run"

    @property
    def type_name(self) -> str:
        return self.value.split()[0].rstrip(",")


class Choice(NamedTuple):
    uses: list[WeightUse]
    form: Form | None = None  # None leaves the weight as it is.
    rounded: Rounded | None = None
    rounds_input: bool = False  # Whether its products may round their input to bytes too.
    evening: Tensor | None = None  # A factor for each input channel, which the weights lack.
    offset: Tensor | None = None  # What the product's result lacks on average.
    is_fitted: bool = False  # Whether samples have moved the codes from the nearest ones.
    reason: str = ""  # Why the weight is wider than asked.

    def described(self, names: Names) -> StoredWeight:
        tensor = self.uses[0].tensor
        known, own = names.of(tensor.payload), "float16" if tensor.element == FLOAT16 else "float32"
        return StoredWeight(
            name=known.weight(tensor.name),
            layers=known.readers,
            form=self.form.type_name if self.form else own,
            stored_bytes=self.rounded.size if self.rounded else tensor.expected_length,
            relative_error=self.rounded.loss.rms if self.rounded else 0,
            rounds_input=self.rounds_input,
            reason=self.reason,
        )


class WeightRecipe(NamedTuple):
    choices: list[Choice]
    releases: Releases  # The releases that run all these forms.

"""Say where smaller weights will be slow, or save little."""

from collections import Counter
from collections.abc import Iterator

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.graph.elements import DOUBLE, FLOAT, FLOAT16
from ort_convert.passes.compressing.applying import PROVIDER_REFUSES
from ort_convert.passes.compressing.choosing import WeightRequest
from ort_convert.passes.compressing.recipe import WeightRecipe
from ort_convert.passes.compressing.uses import LEAST_WEIGHTS, Role, WeightUse, has_cache
from ort_convert.passes.optimizing.context import CPU, Policy
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.results import StoredWeight

FEW_ROWS = 4
NOTABLE_SHARE = 0.3  # Of the stored bytes.


def on_speed(root: Editor, recipe: WeightRecipe, form: str, policy: Policy) -> Iterator[str]:
    groups = [choice.uses for choice in recipe.choices]
    if policy.target.is_gpu:
        if form == "float16":
            yield "so that the CPU can run the file too, each run widens the weights; int8 does not"
    elif form == "int4" and policy.target.platform.may_lack_four_bit_kernels:
        yield "on the web, four-bit weights run several times slower than float; use int8 there"
    elif form == "float16" and _reads_weights_once(root, groups):
        yield (
            "each weight serves only a few rows here, as in a decoder, so float16 can take twice "
            "as long as float; --weights int8 is smaller and faster"
        )
    elif any(uses[0].node.operation.label in ("LSTM", "GRU") for uses in groups):
        yield (
            "a recurrent layer expands its weights in each run, which is slow for a single step; "
            "if your app streams, use int8 and fix the steps with --dim or --shape"
        )
    elif form == "int8" and policy.level != CPU:
        yield (
            "in standard operators, the CPU expands each weight at each run, and a provider may "
            "leave those layers to it; --optimize cpu computes in integers"
        )


def _reads_weights_once(root: Editor, groups: list[list[WeightUse]]) -> bool:
    def has_few_rows(use: WeightUse) -> bool:
        return use.role is Role.PRODUCT and use.rows is not None and use.rows <= FEW_ROWS

    counts = [(uses[0].tensor.element_count, any(map(has_few_rows, uses))) for uses in groups]
    is_most = 2 * sum(n for n, is_few in counts if is_few) > sum(n for n, _ in counts)
    return is_most or has_cache(root)


def check_provider(recipe: WeightRecipe, request: WeightRequest, policy: Policy) -> None:
    """Refuse where the provider leaves too little to shrink."""
    sizes = Counter[bool]()
    for choice in recipe.choices:
        sizes[choice.reason.endswith(PROVIDER_REFUSES)] += choice.uses[0].tensor.expected_length
    provider = policy.target.provider
    if provider and sizes[True] > sizes[False] and not request.stored:
        samples = " Its convolutions can be in integers with --calibrate." * provider.reads_qdq
        raise UnsupportedModelError(
            f"{provider.name} takes no layer whose weights are expanded in each run, "
            f"and such layers hold {sizes[True] / sizes.total():.0%} of the weights. Leave out "
            f"--weights, or leave out --provider to run on the CPU.{samples}"
        )


def warnings(
    root: Editor,
    recipe: WeightRecipe,
    request: WeightRequest,
    policy: Policy,
    weights: list[StoredWeight],
) -> Iterator[str]:
    for pattern in request.keep_float:
        if not request.names.matching(pattern):
            yield f"--keep-float {quote(pattern)} matches no weight or layer."
    yield from _on_passed_over(root, bool(weights))
    if recipe.releases != policy.releases:
        yield (
            f"Four-bit weights need ONNX Runtime {recipe.releases.oldest} or later, where the "
            f"model alone runs from {policy.releases.oldest}. Name your app's release with "
            "--runtime-version."
        )
    yield from _on_size(weights, request.form)


def _on_passed_over(root: Editor, has_others: bool) -> Iterator[str]:
    large = [
        (graph, tensor)
        for graph in root.walk()
        for tensor in graph.initializers.values()
        if tensor.element_count >= LEAST_WEIGHTS
    ]
    if any(t.element in (FLOAT, FLOAT16) and not graph.constant(t.name) for graph, t in large):
        yield "Weights that are also inputs cannot shrink. Use --constant-weights."
    elif any(tensor.element == DOUBLE for _, tensor in large):
        yield "--weights leaves float64 weights as they are. Export the model in float32."
    elif not has_others:
        yield "--weights found no float weights large enough to shrink."


def _on_size(weights: list[StoredWeight], form: str) -> Iterator[str]:
    wider: Counter[str] = Counter()
    for weight in weights:
        if weight.form.startswith("float") and weight.form != form:
            wider[weight.reason] += weight.stored_bytes
    for reason, size in wider.most_common(1):
        if (share := size / sum(weight.stored_bytes for weight in weights)) > NOTABLE_SHARE:
            yield f"{share:.0%} of the large weights, by bytes, stay wider than {form}: {reason}."

"""The verbs that prove a conversion: `verify` and `diff`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ort_convert.convert import to_onnx, to_ort
from ort_convert.decoding import decode
from ort_convert.errors import InvalidModelError, naming
from ort_convert.findings import Difference, OutputComparison, Verification
from ort_convert.payloads import FileRange, all_chunks, same_bytes
from ort_convert.source import Source, StrPath, open_source
from ort_convert.storage.external import SideFiles, holds_ranges
from ort_convert.storage.formats import identify

NO_SUPPLEMENT = Difference(
    "model",
    "the .ort file has no supplement, so its source cannot be restored. Use --run to compare "
    "what the two compute",
)


def verify(
    source: StrPath,
    converted: StrPath | None = None,
    *,
    run: bool = False,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    custom_op_library: StrPath | None = None,
) -> Verification:
    """Check that an `.ort` file restores to its source. Without one, convert to a temporary file.

    Args:
        run: Also run both in ONNX Runtime and compare their outputs. Needs the `runtime` extra.
            A file without a supplement is then judged by its outputs alone.
        inputs: Values to run on. The other inputs are made up. Implies `run`.
        dims: Sizes for symbolic dimensions of made-up inputs; 1 otherwise. Implies `run`.
        custom_op_library: The library of the model's custom operators.
    """
    run = run or bool(inputs) or bool(dims)
    with open_source(source) as original, TemporaryDirectory() as scratch:
        with naming(source):
            if identify(original) == "ort":
                raise InvalidModelError("the file is ORT. Name the ONNX source first, then this.")
            if converted is None:
                converted = Path(scratch, "converted.ort")
                to_ort(source, converted, custom_op_library=custom_op_library)
        with naming(converted), open_source(converted) as result:
            decoded = decode(result, portable=False)
            identical = decoded.exact and same_bytes(
                all_chunks(decoded.pieces), FileRange(original, 0, original.size).chunks()
            )
            find = SideFiles(original.path)
            identical = identical and all(
                holds_ranges(find(stored.location).path, stored) for stored in decoded.side_files
            )
        differences, notes = [], []
        if not decoded.exact and run:
            notes.append("The .ort file has no supplement, so only the outputs were compared.")
        elif not decoded.exact:
            differences = [NO_SUPPLEMENT]
        elif not identical and not (differences := list(diff(source, converted))):
            notes.append("The models are equal, but their files spell the protobuf differently.")
        outputs: list[OutputComparison] = []
        if run:
            outputs = _run_both(original, Path(converted), inputs, dims, custom_op_library, notes)
    ok = not differences and all(output.matches for output in outputs)
    return Verification(ok, identical, tuple(differences), tuple(outputs), tuple(notes))


def diff(a: StrPath, b: StrPath) -> tuple[Difference, ...]:
    """Every difference between two models, each `.onnx` or `.ort`.

    An `.ort` file stands for what `to_onnx` makes of it: its source, if it has a supplement.
    """
    from ort_convert.analysis.difference import compare

    with _as_onnx(a) as (left, left_external), _as_onnx(b) as (right, right_external):
        return tuple(compare(left, right, left_external or right_external))


@contextmanager
def _as_onnx(path: StrPath) -> Iterator[tuple[Source, bool]]:
    """The model as an ONNX file that has been read once, and whether it has external data."""
    from ort_convert.storage.onnx_file import read_onnx

    with ExitStack() as stack:
        source = stack.enter_context(open_source(path))
        with naming(path):
            if identify(source) == "ort":
                scratch = Path(stack.enter_context(TemporaryDirectory()))
                # A name that no side file is likely to have.
                restored = to_onnx(path, scratch / f"{scratch.name}.onnx").destination
                source = stack.enter_context(open_source(restored))
            source_map = read_onnx(source)[1]
            source_map.check_external_data()
        yield source, bool(source_map.external)


def _run_both(
    original: Source,
    converted: Path,
    inputs: Mapping[str, Any] | None,
    dims: Mapping[str, int] | None,
    library: StrPath | None,
    notes: list[str],
) -> list[OutputComparison]:
    from ort_convert import runtime
    from ort_convert.analysis.running import RANDOM_OPERATORS, compare_outputs, make_feeds
    from ort_convert.storage.onnx_file import read_onnx
    from ort_convert.walk import all_operations

    assert original.path
    model, _ = read_onnx(original)
    feeds = make_feeds(model.graph, inputs or {}, dims or {})
    graphs = [model.graph, *(function.body for function in model.functions.values())]
    used = {operation.op_type for graph in graphs for operation in all_operations(graph)}
    expected = runtime.run(original.path, "onnx", feeds, library)
    actual = runtime.run(converted, "ort", feeds, library)
    outputs = compare_outputs(expected, actual, is_random=False)
    if not used.isdisjoint(RANDOM_OPERATORS) and not all(output.matches for output in outputs):
        notes.append("The model draws random numbers, so only types and shapes had to agree.")
        outputs = compare_outputs(expected, actual, is_random=True)
    return outputs

"""ort-convert verify"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from typing import Any

from ort_convert.cli import options
from ort_convert.cli.output import say, show, show_json
from ort_convert.errors import ConvertError, quote

HELP = "check that an .ort file restores to its source, and with --run, computes the same"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="MODEL.onnx", help="or a folder of sources, before that of their outputs")
    add("converted", nargs="?", metavar="MODEL.ort", help="default: convert to a temporary file")
    add("--run", action="store_true", help="run both and compare the outputs (needs onnxruntime)")
    add("--inputs", metavar="FILE.npz", help="run on these arrays; other inputs are made up")
    options.add_sizes(parser)
    add(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help="the largest absolute difference to allow (default: what rounding explains)",
    )
    options.add_own_level(parser)
    options.add_custom_op_library(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    if arguments.converted and (
        arguments.optimize or arguments.target_platform or arguments.skip_rules
    ):
        arguments.usage_error(
            "--optimize, --target-platform and --skip-rule say how to convert, so name no MODEL.ort"
        )

    from ort_convert.verbs.verify import verify

    result = verify(
        arguments.source,
        arguments.converted,
        run=arguments.run,
        inputs=_read_arrays(arguments.inputs) if arguments.inputs else None,
        dims=arguments.dims,
        shapes=arguments.shapes,
        custom_op_library=arguments.custom_op_library,
        optimize=arguments.optimize,
        target_platform=arguments.target_platform,
        skip_rules=options.skipped_rules(arguments),
        tolerance=arguments.tolerance,
    )
    if arguments.json:
        show_json(result)
        return int(not result.ok)
    for note in result.notes:
        say(f"note: {note}")
    for difference in result.differences:
        show(f"{difference.path}: {difference.description}")
    for output in result.outputs:
        error = output.largest_error
        found = "another type, shape or NaN" if error is None else f"largest difference {error:.3g}"
        show(f"output {quote(output.name)}: {found}{'' if output.matches else ', too much'}")
    show(
        "DIFFERENT" if not result.ok else "ok: restores byte for byte" if result.identical else "ok"
    )
    return int(not result.ok)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < float("inf"):
            return number
    raise ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")


def _read_arrays(path: str) -> dict[str, Any]:
    import zlib
    from zipfile import BadZipFile

    from numpy.lib.npyio import NpzFile

    try:
        with open(path, "rb") as file, NpzFile(file) as arrays:
            return dict(arrays)
    except (BadZipFile, zlib.error, ValueError, EOFError):
        cause = (
            "not an .npz file of plain arrays. Save them with numpy.savez, under the inputs' names."
        )
        raise ConvertError(cause, path) from None

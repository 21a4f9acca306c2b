"""ort-convert verify"""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ort_convert.cli import options
from ort_convert.cli.output import INTERRUPTED, say, show, show_json
from ort_convert.cli.progress import following_stages
from ort_convert.errors import quote

if TYPE_CHECKING:
    from ort_convert.results import OutputComparison, Verification

HELP = "check that an .ort file restores to its source, and with --run, computes the same"
CANNOT_JUDGE = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 the same; 1 different or refused; 3 could not judge."
    add = parser.add_argument
    add("source", metavar="MODEL.onnx", help="the source, or a folder of sources")
    add(
        "converted",
        nargs="?",
        metavar="MODEL.ort",
        help="the converted file, or a folder of them (default: convert to a temporary file)",
    )
    add("--run", action="store_true", help="run both and compare the outputs (needs onnxruntime)")
    add("--inputs", metavar="FILE.npz", help="run on these arrays; other inputs are made up")
    add(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help="the largest absolute difference to allow (default: what rounding explains)",
    )
    options.add_conversion(
        parser,
        "As for to-ort. If you name MODEL.ort, only --dim, --shape and --custom-op-library apply.",
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from ort_convert.api.verify import conversion_only, verify

    keywords = options.keywords(arguments)
    if arguments.converted and conversion_only(keywords):
        arguments.usage_error(
            "MODEL.ort is converted already. Leave it out, or leave out flags such as --optimize "
            "and --runtime-version"
        )
    with _leaving_at_once(), following_stages() as on_progress:
        result = verify(
            arguments.source,
            arguments.converted,
            run=arguments.run,
            inputs=arguments.inputs,
            tolerance=arguments.tolerance,
            on_progress=on_progress,
            **keywords,
        )
    if arguments.json:
        show_json(result)
    else:
        _show(result)
    return CANNOT_JUDGE if result.unjudged else int(not result.ok)


@contextmanager
def _leaving_at_once() -> Iterator[None]:
    """After a signal and the clean-up. An orderly exit would wait for the runtime's last kernel."""
    from ort_convert.runtime import is_busy

    try:
        yield
    except KeyboardInterrupt:
        if is_busy():
            say("interrupted")
            os._exit(INTERRUPTED)
        raise
    except SystemExit as stop:
        if is_busy() and isinstance(stop.code, int):
            os._exit(stop.code)
        raise


def _show(result: "Verification") -> None:
    for note in result.notes:
        say(f"note: {note}")
    for difference in result.differences:
        show(f"{difference.path}: {difference.description}")
    for output in result.outputs:
        show(f"output {quote(output.name)}: {_finding(output)}")
    for reason in result.unjudged:
        say(f"cannot judge: {reason}")
    if result.ok:
        show("ok: restores byte for byte" if result.identical else "ok")
    else:
        show("CANNOT JUDGE" if result.unjudged else "DIFFERENT")


def _finding(output: "OutputComparison") -> str:
    error, limit = output.largest_error, output.allowed_error
    if error is None:
        parts = ["another type, shape or NaN"]
    elif error:
        allowed = "no limit" if limit is None else f"limit {limit:.3g}"
        parts = [f"largest difference {error:.3g}", allowed]
    else:
        parts = ["largest difference 0"] * output.judged
    if not output.matches:
        parts.append("too much" if output.judged else "not judged")
    return ", ".join(parts)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < float("inf"):
            return number
    raise ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")

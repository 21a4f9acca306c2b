"""ort-convert to-onnx"""

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path

from ort_convert.cli.destinations import destination
from ort_convert.cli.output import counted, say, show, size
from ort_convert.cli.progress import following_stages
from ort_convert.errors import naming

HELP = "turn an .ort file back into ONNX: its exact source, or else an equivalent model"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.ort")
    add(
        "-o", "--output", metavar="OUT", help="default: MODEL.onnx, or MODEL.restored.onnx if taken"
    )
    add("--portable", action="store_true", help="use only standard ONNX operators, for other tools")
    add("--optimized", action="store_true", help="write what the runtime will run, not the source")


def run(arguments: Namespace) -> int:
    from ort_convert.api.convert import to_onnx, unused_name

    model, output = Path(arguments.model), arguments.output
    # Only a file that the user has named is replaced, so in a folder the name must be unused.
    name = unused_name(Path(output or "", model.name or "model")).name
    chosen = destination(output, name) if output else nullcontext()
    with naming(arguments.model), following_stages(), chosen as path:
        report = to_onnx(model, path, portable=arguments.portable, optimized=arguments.optimized)
    for warning in report.warnings:
        say(f"note: {warning}")
    way = "restored exactly" if report.exact else "lifted, not exact"
    if report.traces_left_out:
        way = f"restored, but for {counted(report.traces_left_out, 'trace')}"
    show(f"{report.destination}: {size(report.output_bytes)}, {way}")
    return 0

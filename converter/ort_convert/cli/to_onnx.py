"""ort-convert to-onnx"""

from argparse import ArgumentParser, Namespace

from ort_convert.cli.output import say, show, size
from ort_convert.errors import naming

HELP = "turn an .ort file back into ONNX: its exact source, or else an equivalent model"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.ort")
    add(
        "-o", "--output", metavar="OUT", help="default: MODEL.onnx, or MODEL.restored.onnx if taken"
    )
    add(
        "--portable", action="store_true", help="rewrite the runtime's operators into standard ones"
    )
    add("--optimized", action="store_true", help="write what the runtime will run, not the source")


def run(arguments: Namespace) -> int:
    from ort_convert.verbs.convert import to_onnx

    with naming(arguments.model):
        report = to_onnx(
            arguments.model,
            arguments.output,
            portable=arguments.portable,
            optimized=arguments.optimized,
        )
    for warning in report.warnings:
        say(f"note: {warning}")
    way = "restored exactly" if report.exact else "lifted, not exact"
    show(f"{report.destination}: {size(report.output_bytes)}, {way}")
    return 0

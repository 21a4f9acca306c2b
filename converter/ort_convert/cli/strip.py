"""ort-convert strip"""

import os
from argparse import ArgumentParser, Namespace

from ort_convert.cli.destinations import destination
from ort_convert.cli.output import say, show, size
from ort_convert.errors import naming

HELP = "remove from an .ort file the supplement, which only serves to restore its source"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.ort")
    parser.add_argument("-o", "--output", metavar="OUT", help="default: the file itself")


def run(arguments: Namespace) -> int:
    from ort_convert.api.convert import strip

    model = arguments.model
    with naming(model), destination(arguments.output or model, os.path.basename(model)) as path:
        report = strip(model, path)
    for warning in report.warnings:
        say(f"warning: {model}: {warning}")
    removed = report.source_bytes - report.output_bytes
    change = f"{size(removed)} removed" if removed else "it had no supplement"
    show(f"{report.destination}: {size(report.output_bytes)}, {change}")
    return 0

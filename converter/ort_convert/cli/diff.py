"""ort-convert diff"""

from argparse import ArgumentParser, Namespace

from ort_convert.cli import options
from ort_convert.cli.output import show, show_json

HELP = "list the differences between two models, each .onnx or .ort"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from ort_convert.api.verify import diff

    differences = diff(arguments.a, arguments.b)
    if arguments.json:
        show_json(differences)
    elif not differences:
        show("no differences")
    else:
        for difference in differences:
            show(f"{difference.path}: {difference.description}")
    return int(bool(differences))

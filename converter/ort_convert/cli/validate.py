"""ort-convert validate"""

from argparse import ArgumentParser, Namespace

from ort_convert.cli import options
from ort_convert.cli.output import counted, say, show, show_json
from ort_convert.cli.progress import following_stages

HELP = "list every reason why a model would be refused, or would not load"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or .ort file")
    options.add_conversion(
        parser,
        "An .onnx file is checked as to-ort would convert it with these flags. An .ort file is "
        "checked as it is, against --runtime-version, --target-platform and --provider webgpu.",
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from ort_convert.api.examine import validate

    with following_stages():
        result = validate(arguments.model, **options.keywords(arguments))
    if arguments.json:
        show_json(result)
        return int(not result.ok)
    for warning in result.warnings:
        say(f"warning: {warning}")
    for problem in result.problems:
        show(f"{problem.place or 'model'}: {problem.message}")
    verdict = "valid" if result.ok else counted(len(result.problems), "problem")
    runs = f", for ONNX Runtime {result.oldest_runtime} or later" if result.oldest_runtime else ""
    show(f"{arguments.model}: {verdict}{runs}")
    return int(not result.ok)

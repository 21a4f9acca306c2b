"""ort-convert ops-config"""

from argparse import ArgumentParser, Namespace

from ort_convert.cli import options
from ort_convert.cli.destinations import destination
from ort_convert.cli.output import say, show

HELP = "write the operator config for a reduced runtime build, or check models against one"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="MODEL_OR_DIR_OR_CONFIG", help="all go into one config")
    add("--types", action="store_true", help="limit operators to the element types in use")
    add("-o", "--output", metavar="OUT", help="default: print it")
    add("--check", metavar="CONFIG", help="list what a build made from this config lacks")
    options.add_conversion(parser, "For .onnx files: pass the flags that you give to-ort.")


def run(arguments: Namespace) -> int:
    from pathlib import Path

    from ort_convert.api.configs import model_files, required_operators
    from ort_convert.formats.storage.atomic import check_distinct, staged

    result = required_operators(
        arguments.paths,
        types=arguments.types,
        check=arguments.check,
        **options.keywords(arguments),
    )
    if arguments.output:
        with (
            destination(arguments.output, "required_operators.config") as path,
            staged() as staging,
        ):
            if path.exists():  # A config may be merged into itself.
                others = filter(None, (arguments.check, arguments.custom_op_library))
                check_distinct(path, [*model_files(arguments.paths), *map(Path, others)])
            staging.write(path, ".config", [result.config.encode()])
    elif not arguments.check:
        print(result.config.rstrip("\n"), flush=True)
    for warning in result.warnings:
        say(f"warning: {warning}")
    for lack in result.missing:
        show(f"missing {lack}")
    if arguments.check and not result.missing:
        show(f"{arguments.check} has every operator and type that is needed")
    return int(bool(result.missing))

"""The `ort-convert` command. A command imports the library only when it runs."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ort_convert import __version__
from ort_convert.cli.output import run_command

# Each command has a module of its name, with HELP, add_arguments and run.
COMMANDS = "to-ort to-onnx verify profile diff inspect validate ops-config strip"
# A graph's objects all live until it is written, so collecting garbage would only cost time.
GC_THRESHOLD = 4_000_000


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="ort-convert",
        description="Convert between ONNX and ORT, the format of ONNX Runtime's mobile builds.",
        epilog="Exit status: 0 success; 1 refused, different or invalid; 2 wrong usage; "
        "3 verify could not judge.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    names = COMMANDS.split()
    # Setting up the commands that are not called would slow every start.
    for name in argv[:1] if argv and argv[0] in names else names:
        command = import_module(f"{__name__}.{name.replace('-', '_')}")
        subparser = subparsers.add_parser(name, help=command.HELP, description=command.HELP)
        subparser.set_defaults(command=command, usage_error=subparser.error)
        command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    return run_command(lambda: arguments.command.run(arguments))


def console() -> int:
    """`main`, with settings that suit only a process that does nothing else."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would only spin.
    gc.set_threshold(GC_THRESHOLD)
    try:
        return main()
    finally:
        gc.freeze()  # Spares the exit a last collection.

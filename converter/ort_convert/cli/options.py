"""Arguments that several commands take."""

from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

OWN_LEVELS = ("cpu", "standard")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_runtime_version(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--runtime-version",
        metavar="X.Y",
        type=_release,
        help="refuse what this release of ONNX Runtime cannot run",
    )


def add_custom_op_library(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--custom-op-library",
        metavar="LIB",
        help="the shared library of the model's custom operators (needs onnxruntime)",
    )


def add_target(parser: ArgumentParser) -> None:
    add_runtime_version(parser)
    parser.add_argument(
        "--allow-unsupported",
        action="store_true",
        help="keep nodes that have no CPU kernel, and float16 as it is, for other providers",
    )
    add_custom_op_library(parser)


def add_own_level(parser: ArgumentParser) -> None:
    """For the commands that convert on their way."""
    parser.add_argument("--optimize", choices=OWN_LEVELS, help="convert as to-ort does with this")
    add_tuning(parser)


def add_tuning(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--target-platform",
        choices=["arm", "amd64"],
        help="with --optimize: arm allows int8 QDQ fusions, and kernels that only ARM has",
    )
    parser.add_argument(
        "--skip-rule",
        action="append",
        default=[],
        dest="skip_rules",
        metavar="NAME",
        help="with --optimize cpu or standard: leave this rewrite out; may be repeated",
    )


def add_sizes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        action=_AddPair,
        default={},
        dest="dims",
        type=_dimension,
        metavar="NAME=N",
        help="fix the inputs' dimensions of this name; may be repeated",
    )
    parser.add_argument(
        "--shape",
        action=_AddPair,
        default={},
        dest="shapes",
        type=_shape,
        metavar="INPUT=N,N,...",
        help="fix the whole shape of an input; may be repeated",
    )


class _AddPair(Action):
    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, pair: Any, _: str | None = None
    ) -> None:
        (name, sizes), given = pair, getattr(namespace, self.dest)
        # In an ASCII locale a name arrives as escaped bytes, which are those of the model's UTF-8.
        name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
        if given.get(name, sizes) != sizes:
            raise ArgumentError(self, f"{name!r} is given as {given[name]} and as {sizes}")
        setattr(namespace, self.dest, given | {name: sizes})


def _dimension(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not name or not _is_size(number):
        raise ArgumentTypeError(f"expected NAME=N, not {text!r}")
    return name, int(number)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    numbers = listed.split(",") if listed else []
    if not name or not all(map(_is_size, numbers)):
        raise ArgumentTypeError(f"expected INPUT=N,N,..., not {text!r}")
    return name, list(map(int, numbers))


def _is_size(text: str) -> bool:
    return text.strip().isdecimal() and int(text) < 2**31


def skipped_rules(arguments: Namespace) -> frozenset[str]:
    from ort_convert.pipeline.options import check_skipped

    try:
        check_skipped(arguments.skip_rules, arguments.optimize)
    except ValueError as error:
        arguments.usage_error(f"--skip-rule: {error}")
    return frozenset(arguments.skip_rules)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive number, not {text!r}")
    return int(text)


def _release(text: str) -> str:
    from ort_convert.operators.releases import parse_release

    try:
        parse_release(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return text

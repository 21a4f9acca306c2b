"""Arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError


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

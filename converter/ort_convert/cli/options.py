"""Arguments that several commands take."""

import sys
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from argparse import _ActionsContainer

    from ort_convert.pipeline.keywords import Keywords

LEVELS = ("cpu", "standard", "none", "fixed", "runtime")
KEYWORDS = (
    *("supplement", "keep_traces", "optimize", "runtime_version", "target_platform", "dims"),
    *("shapes", "constant_weights", "weights", "keep_float", "explain", "skip_rules"),
    *("provider", "build_config", "allow_unsupported", "custom_op_library"),
)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_conversion(parser: ArgumentParser, description: str | None = None) -> None:
    """The flags that decide what `to-ort` writes. `keywords` reads them."""
    group = parser.add_argument_group("how to convert", description)
    add = group.add_argument
    add(
        "--optimize",
        nargs="?",
        const="cpu",
        default=SUPPRESS,
        metavar="LEVEL",
        help="`cpu` (the default) is for the CPU; `standard` keeps to standard operators, as "
        "CoreML and NNAPI need; `none` leaves the operators as exported. `fixed` and `runtime` "
        "are the official converter's names for `cpu` and `standard`",
    )
    add(
        "--weights",
        choices=["int8", "int4", "float16"],
        help="store the weights smaller: int8 makes about a quarter of the size. This is lossy, "
        "and the source cannot be restored",
    )
    add(
        "--keep-float",
        action="append",
        default=[],
        metavar="PATTERN",
        help="with --weights, leave the layers or weights of this name as they are; `*` stands for "
        "any text; may be repeated",
    )
    add(
        "--runtime-version",
        metavar="X.Y",
        type=_release,
        help="the oldest release of ONNX Runtime that your app uses. Naming it can make the file "
        "faster, and a model that it cannot run is refused",
    )
    add(
        "--target-platform",
        choices=["arm", "amd64", "web"],
        help="the app runs on this platform only (default: any), which can make the file faster",
    )
    add(
        "--provider",
        choices=["coreml", "coreml-neuralnetwork", "nnapi"],
        help="the execution provider of your app: write what it takes; implies --optimize standard",
    )
    add(
        "--build-config",
        metavar="FILE",
        help="the operator config of your app's reduced build: use only its kernels",
    )
    add_sizes(group)
    add(
        "--constant-weights",
        action="store_true",
        help="take weights off the list of inputs, where old exporters put them, to optimise them",
    )
    add(
        "--skip-rule",
        action="append",
        default=[],
        dest="skip_rules",
        metavar="NAME",
        help="turn off this rule of the optimiser; may be repeated",
    )
    add(
        "--keep-traces",
        action="store_true",
        help="keep the exporter's stack traces and paths, which name folders and quote code",
    )
    add(
        "--allow-unsupported",
        action="store_true",
        help="for other providers: keep float16, and nodes that the CPU cannot run. The default "
        "level is then `standard`",
    )
    add(
        "--custom-op-library",
        metavar="LIB",
        help="the shared library of the model's custom operators (needs onnxruntime)",
    )


def keywords(arguments: Namespace) -> "Keywords":
    """For the library. A level that is left out stays out."""
    given: Any = {name: value for name, value in vars(arguments).items() if name in KEYWORDS}
    if given.get("optimize", "cpu") not in LEVELS:
        arguments.usage_error(f"--optimize takes {', '.join(LEVELS)}, not {given['optimize']!r}")
    if arguments.keep_float and not arguments.weights:
        arguments.usage_error("--keep-float goes with --weights")
    if arguments.skip_rules:
        from ort_convert.pipeline.options import Options

        try:
            Options.of(given)
        except ValueError as error:
            arguments.usage_error(f"--skip-rule: {error}")
    return cast("Keywords", given)


def add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        metavar="PATH",
        help="an .npz file, or a folder of those or of test_data_set_* folders; other inputs are "
        "made up",
    )


def add_sizes(parser: "_ActionsContainer") -> None:
    parser.add_argument(
        "--dim",
        action=_AddPair,
        default={},
        dest="dims",
        type=_dimension,
        metavar="NAME=N",
        help="fix an input size by its name, as in batch=1; may be repeated",
    )
    parser.add_argument(
        "--shape",
        action=_AddPair,
        default={},
        dest="shapes",
        type=_shape,
        metavar="INPUT=N,N,...",
        help="fix the shape of an input, as in image=1,3,224,224; may be repeated",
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


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive number, not {text!r}")
    return int(text)


def _release(text: str) -> str:
    from ort_convert.target.operators.releases import parse_release

    try:
        parse_release(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def number(expected: str, most: float = sys.float_info.max) -> Callable[[str], float]:
    """The type of an argument from 0 to `most`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 <= (found := float(text)) <= most:
                return found
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse

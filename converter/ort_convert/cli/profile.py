"""ort-convert profile"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ort_convert.cli import options
from ort_convert.cli.output import counted, say, show, show_json, size
from ort_convert.cli.progress import following_stages
from ort_convert.cli.tables import Section, print_sections
from ort_convert.cli.verify import leaving_at_once

if TYPE_CHECKING:
    from ort_convert.findings import Profile

HELP = "time a model on this machine, or two side by side (needs onnxruntime)"
MOST_ROWS = 8


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an .onnx or .ort file")
    add("other", nargs="?", metavar="OTHER", help="a second one, to run in turns with the first")
    options.add_inputs(parser)
    options.add_flags(parser, "dims", "shapes")
    add(
        "--seconds",
        type=options.number("a number of seconds"),
        default=3,
        metavar="S",
        help="to run for (default: 3)",
    )
    add("--threads", type=options.positive, default=1, metavar="N", help="for one run (default: 1)")
    add("--custom-op-library", metavar="LIB", help="the library of the model's custom operators")
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from ort_convert.api.profile import profile

    names = ("inputs", "dims", "shapes", "seconds", "threads", "custom_op_library")
    keywords = {name: getattr(arguments, name) for name in names}
    with leaving_at_once(), following_stages() as on_progress:
        result = profile(arguments.model, arguments.other, on_progress=on_progress, **keywords)
    if arguments.json:
        show_json(result)
        return 0
    print_sections(_sections(result), MOST_ROWS)
    if result.ratio is not None:
        first, second = (model.path for model in result.models)
        show("")
        show(f"{first} takes {result.ratio:.2f} of the time of {second}")
    for note in result.notes:
        say(f"note: {note}")
    return 0


def _sections(result: "Profile") -> Iterator[Section]:
    models = result.models
    yield "Inputs", [(name, str(list(shape))) for name, shape in result.inputs.items()]
    rows: list[Sequence[str]] = [
        ("", *(model.path for model in models)),
        ("median run", *(_time(model.median_seconds) for model in models)),
        ("load", *(_time(model.load_seconds) for model in models)),
        ("peak memory", *("?" if m.peak_bytes is None else size(m.peak_bytes) for m in models)),
    ]
    yield f"ONNX Runtime {result.runtime}, {counted(result.threads, 'thread')}", rows
    for model in models:
        yield (
            f"{model.path}: time by operator",
            [
                (t.name, counted(t.nodes, "node"), _time(t.seconds), f"{t.share:.1%}")
                for t in model.operators
            ],
        )
        yield (
            f"{model.path}: time by node",
            [(t.op_type, _time(t.seconds), f"{t.share:.1%}", t.name) for t in model.nodes],
        )


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"

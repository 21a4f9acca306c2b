"""ort-convert verify"""

import math
import os
import re
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ort_convert.cli import options
from ort_convert.cli.output import INTERRUPTED, counted, say, show, show_json
from ort_convert.cli.progress import following_stages
from ort_convert.cli.tables import LONGEST_FLAGS, Section, print_sections
from ort_convert.errors import quote

if TYPE_CHECKING:
    from ort_convert.findings import Location, OutputComparison, Verification

HELP = "check that an .ort file restores to its source, and with --run, computes the same"
CANNOT_JUDGE = 3
MOST_LAYERS, MOST_NODES, MOST_FLIPS = 10, 6, 10
OWN_OPTIONS = ("max_error", "outputs")
JUDGING = (*OWN_OPTIONS, "run", "inputs", "tolerance", "min_cosine", "min_agreement", "locate")
LEAST_FAMILY = 4  # So many outputs of numbered layers share a line, as a cache's always do.
CACHE_WORDS = re.compile("present|past|cache", re.IGNORECASE)
AMOUNT = options.number("a number, 0 or more")
SHARE = options.number("a number from 0 to 1", most=1)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 the same; 1 different or refused; 3 could not judge."
    add = parser.add_argument
    add("source", metavar="MODEL.onnx", help="the source, or a folder of sources")
    add(
        "converted",
        nargs="?",
        metavar="MODEL.ort",
        help="the converted file, or a folder of them (default: convert to a temporary file)",
    )
    add("--run", action="store_true", help="run both and compare the outputs (needs onnxruntime)")
    options.add_inputs(parser)
    add(
        "--outputs",
        action="append",
        default=[],
        metavar="PATTERN",
        help="judge only these outputs, where * is any text; may be repeated",
    )
    add(
        "--tolerance",
        type=AMOUNT,
        metavar="T",
        help="the largest absolute difference to allow (default: what rounding explains)",
    )
    add(
        "--max-error",
        type=AMOUNT,
        metavar="E",
        help="judge by accuracy instead: fail if an output's relative error is larger",
    )
    add(
        "--min-cosine",
        type=SHARE,
        metavar="C",
        help="likewise, if a float output's cosine similarity is lower on any sample",
    )
    add(
        "--min-agreement",
        type=SHARE,
        metavar="A",
        help="likewise, for the share of labels or top choices that stay the same",
    )
    add(
        "--locate",
        action="store_true",
        help="name the node at which a difference begins; for smaller weights, rank the layers",
    )
    options.add_conversion(
        parser,
        "As for to-ort. If you name MODEL.ort, only --dim, --shape, --custom-op-library and "
        "--provider webgpu apply. The last runs the file on that provider, and implies --run.",
        OWN_OPTIONS,
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from ort_convert.api.verify import conversion_only, verify

    keywords = options.keywords(arguments, OWN_OPTIONS)
    if arguments.calibrate is not None:  # The conversion gets `--max-error` too, and refuses 0.
        options.keywords(arguments)
    if arguments.converted and conversion_only(keywords):
        arguments.usage_error(
            "MODEL.ort is converted already. Leave it out, or leave out flags such as --optimize "
            "and --runtime-version"
        )
    keywords |= {name: getattr(arguments, name) for name in JUDGING}
    with leaving_at_once(), following_stages() as on_progress:
        result = verify(arguments.source, arguments.converted, on_progress=on_progress, **keywords)
    if arguments.json:
        show_json(result)
    else:
        _show(result, arguments.inputs is not None)
    return CANNOT_JUDGE if result.unjudged else int(not result.ok)


@contextmanager
def leaving_at_once() -> Iterator[None]:
    """Exit as soon as a signal's clean-up is done. Python would wait for the running kernel."""
    from ort_convert.running.session import is_busy

    try:
        yield
    except KeyboardInterrupt:
        if is_busy():
            say("interrupted")
            os._exit(INTERRUPTED)
        raise
    except SystemExit as stop:
        if is_busy() and isinstance(stop.code, int):
            os._exit(stop.code)
        raise


def _show(result: "Verification", has_inputs: bool) -> None:
    for note in result.notes:
        say(f"note: {note}")
    for difference in result.differences:
        show(f"{difference.path}: {difference.description}")
    for family in _families(result.outputs):
        worst = max(family, key=_gravity)
        finding = f"{quote(worst.name)}: {_finding(worst, result.by_accuracy)}"
        has_figures = (
            (has_inputs or result.by_accuracy) and worst.samples and worst.largest_error != 0
        )
        if len(family) > 1:
            passed = f"{len(family)} outputs, of which {sum(o.matches for o in family)} pass"
            error = f", {next(_figures(worst))}" if has_figures else ""
            show(f"{passed}; the worst is {finding}{error}")
            continue
        show(f"output {finding}")
        for line in (", ".join(_figures(worst)), *_flips(worst)) if has_figures else ():
            show(f"  {line}")
    print_sections(_places(result), MOST_LAYERS, LONGEST_FLAGS)
    for reason in result.unjudged:
        say(f"cannot judge: {reason}")
    if result.ok:
        show("ok: restores byte for byte" if result.identical else "ok")
    else:
        show("CANNOT JUDGE" if result.unjudged else "DIFFERENT")


def _families(outputs: "Iterable[OutputComparison]") -> "Iterator[list[OutputComparison]]":
    """The outputs in groups: each model's cache, each run such as `hidden.N`, or one alone."""
    families = defaultdict(list)
    for output in outputs:
        model, _, name = output.name.rpartition(" › ")
        stem = None if CACHE_WORDS.search(name) else re.sub(r"\.[0-9].*", ".", name)
        families[model, stem].append(output)
    for (_, stem), family in families.items():
        is_one = stem is None or len(family) >= LEAST_FAMILY
        yield from [family] if is_one else ([output] for output in family)


def _gravity(output: "OutputComparison") -> tuple[bool, bool, float]:
    error = output.relative_error if output.samples else output.largest_error
    return not output.matches, output.judged, math.inf if error is None else error


def _figures(output: "OutputComparison") -> Iterator[str]:
    if output.relative_error is not None:
        yield f"relative error {output.relative_error:.3g}{' of its spectrum' * output.by_spectrum}"
    if output.cosine is not None:
        yield f"lowest cosine {output.cosine:.6f}"
    if output.agreement is not None:
        yield f"same choice {output.agreement:.1%}"
    yield f"worst of {counted(output.samples, 'sample')}: {output.worst_sample}"


def _flips(output: "OutputComparison") -> Iterator[str]:
    if output.sample_agreement is not None:
        same = output.samples - len(output.flips)
        yield f"every choice is the same in {same:,} of {counted(output.samples, 'sample')}"
    for flip in output.flips[:MOST_FLIPS]:
        margin = "" if flip.margin is None else f", margin in the source {flip.margin:.3g}"
        yield f"  {flip.sample}: {flip.changed:,} of {flip.choices:,} changed{margin}"
    if len(output.flips) > MOST_FLIPS:
        yield f"  and {len(output.flips) - MOST_FLIPS:,} more, which --json lists"


def _places(result: "Verification") -> Iterator[Section]:
    def error(place: "Location") -> str:
        return (
            "NaN or another shape"
            if place.relative_error is None
            else f"{place.relative_error:.3g}"
        )

    if place := result.location:
        nodes, more = ", ".join(map(quote, place.nodes[:MOST_NODES])), len(place.nodes) - MOST_NODES
        rows = {
            "seen in": f"{quote(place.value)}, relative error {error(place)}",
            "nodes": nodes * (len(place.nodes) > 1) + f" and {more:,} more" * (more > 0),
            "rules": ", ".join(place.rules) or "none of ours is known to have touched it",
        }
        flags = [("try", f"--skip-rule {name}") for name in place.rules]
        title = f"The difference begins at {place.op_type} {quote(place.node)}"
        yield title, [*(row for row in rows.items() if row[1]), *flags]
    yield (
        "The relative error that each layer adds, and how to spare it",
        [(error(place), place.op_type, place.remedy) for place in result.layer_errors],
    )


def _finding(output: "OutputComparison", by_accuracy: bool) -> str:
    error, limit = output.largest_error, output.allowed_error
    if error is None:
        parts = ["another type, shape or NaN"]
    elif error:
        allowed = (
            ["rounding that adds up"] * (output.matches and not by_accuracy)
            if limit is None
            else [f"limit {limit:.3g}"]
        )
        parts = [f"largest difference {error:.3g}", *allowed]
    else:
        parts = ["largest difference 0"] * output.judged
    if not output.matches:
        failure = "not accurate enough" if by_accuracy and limit is None else "too much"
        parts.append(failure if output.judged else "not judged")
    return ", ".join(parts)

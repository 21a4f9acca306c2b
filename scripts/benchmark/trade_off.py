"""Error against time of a text detector, under several limits of `--max-error`, and its plot."""

import json
import math
from typing import NamedTuple

from scripts.benchmark import racing
from scripts.benchmark.measuring import OURS, SCRIPTS, ZOO, expect, output_of, python
from scripts.benchmark.tables import charts, row

LIMITS = (0.02, 0.04, 0.08)
ALLOWED_EXCESS = 1.5  # Of the error on other samples, over the limit.
LEFT, TOP, WIDTH, HEIGHT = 70, 30, 520, 260  # The area within the axes, in pixels.
BLUE, GREY = "#2f6fb3", "#666"


class Point(NamedTuple):
    label: str
    time: float  # A share of the float file's.
    error: float


def trade_off(_: int) -> None:
    racing.sources()
    source = ZOO / "ocr_det.onnx"
    output_of(python(SCRIPTS / "pages.py"))
    wide = racing.converted(source, "float.ort")
    row("ocr_det with `--weights int8`", "Time over float", "Relative error", is_head=True)

    def measured(label: str, *flags: str) -> Point:
        file = racing.converted(source, "small.ort", "--weights", "int8", *flags)
        verify = [OURS, "verify", str(source), file, "--inputs", "test", "--max-error", "1"]
        (output,) = json.loads(output_of([*verify, "--json"]))["outputs"]
        point = Point(label, racing.timed(source, file, wide)[1], output["relative_error"])
        row(label, f"{point.time:.2f}", f"{point.error:.3f}")
        return point

    calibrate = ("--calibrate", "calibration")
    others = [measured("no samples"), measured("no limit", *calibrate)]
    limited = [measured(str(limit), *calibrate, "--max-error", str(limit)) for limit in LIMITS]
    for limit, point in zip(LIMITS, limited, strict=True):
        expect(point.error <= ALLOWED_EXCESS * limit, f"ocr_det: the error under {limit}")
    charts["trade-off.svg"] = plot(limited, [*others, Point("float", 1, 0)])


def plot(limited: list[Point], others: list[Point]) -> str:
    """The points under a limit are joined by a line."""
    tenths = math.ceil(max(point.time for point in limited + others) * 10 + 0.5)
    percents = math.ceil(max(point.error for point in limited + others) * 100 + 0.3)

    def place(time: float, error: float) -> tuple[int, int]:
        x, y = time * 10 / tenths, 1 - error * 100 / percents
        return LEFT + round(WIDTH * x), TOP + round(HEIGHT * y)

    def text(x: int, y: int, words: str, anchor: str = "middle", colour: str = "black") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 50}" '
        f'height="{TOP + HEIGHT + 50}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(10, 18, "Relative error", "start"),
        text(LEFT + WIDTH, 18, "Calibrated, with its --max-error", "end", BLUE),
        text(LEFT + WIDTH // 2, TOP + HEIGHT + 40, "Time, as a share of the float file's"),
    ]
    for tenth in range(0, tenths + 1, 2):
        x, y = place(tenth / 10, 0)
        parts += [f'<path d="M{x} {y}V{TOP}" stroke="#ddd"/>', text(x, y + 18, f"{tenth / 10}")]
    for percent in range(0, percents + 1, math.ceil(percents / 8)):
        x, y = place(0, percent / 100)
        label = text(x - 8, y + 4, f"{percent / 100:.2f}", "end")
        parts += [f'<path d="M{x} {y}h{WIDTH}" stroke="#ddd"/>', label]
    line = " ".join("{},{}".format(*place(point.time, point.error)) for point in limited)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{BLUE}"/>')
    # The two kinds of label lie on different sides, since their points can coincide.
    for points, colour, shift, anchor in ((others, GREY, -8, "end"), (limited, BLUE, 8, "start")):
        for point in points:
            x, y = place(point.time, point.error)
            parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
            parts.append(text(x + shift, y - 5, point.label, anchor, colour))
    return "\n".join([*parts, "</svg>", ""])

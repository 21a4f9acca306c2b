"""ort-convert inspect"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ort_convert.cli.output import say, show, show_json, size, write
from ort_convert.errors import naming, printable

if TYPE_CHECKING:
    from ort_convert.analysis.summary import Summary

HELP = "describe a model: inputs, outputs, operators and where its bytes go"
MOST_ROWS, LONGEST_TEXT = 20, 160
Section = tuple[str, list[Sequence[str]]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--graph", action="store_true", help="print the graph as Graphviz DOT")


def run(arguments: Namespace) -> int:
    from ort_convert.verbs.examine import draw, inspect

    if arguments.graph:
        with naming(arguments.model):
            write(draw(arguments.model), sys.stdout)
        return 0
    summary = inspect(arguments.model)
    if arguments.json:
        show_json(summary)
    elif not summary.proto_parse_error:
        _print(list(_sections(arguments.model, summary)))
    if not summary.parse_ok:
        say(f"error: {arguments.model}: {summary.proto_parse_error or summary.parse_error}")
    return int(not summary.parse_ok)


def _sections(name: str, s: "Summary") -> Iterator[Section]:
    from ort_convert.graph.value_types import describe_shape

    form = (
        f"ORT version {s.format_version}, weights aligned to {s.alignment}"
        if s.alignment
        else "ONNX"
    )
    facts = {
        "format": f"{form}, IR version {s.ir_version}",
        "producer": f"{s.producer_name} {s.producer_version}".strip(),
        "description": s.model_doc_string,
        "opsets": ", ".join(f"{o.domain or 'ai.onnx'} {o.version}" for o in s.opset_import),
        "nodes": f"{s.graph_node_count:,}",
        "initializers": f"{s.initializer_count + s.sparse_initializer_count:,}",
        "functions": f"{s.functions_count or ''}",
        "runs on": f"ONNX Runtime {s.oldest_runtime} or later"
        if s.oldest_runtime
        else "see `validate`",
    }
    yield name, [(key, value) for key, value in facts.items() if value]
    for title, values in (("Inputs", s.graph_inputs), ("Outputs", s.graph_outputs)):
        yield title, [(v.name, v.type or "?", describe_shape(v.shape)) for v in values]
    parts = {f"{element} weights": count for element, count in s.weight_bytes.items()}
    parts |= {"graph": s.graph_bytes, "supplement": s.supplement_bytes}
    total = s.byte_count + s.external_bytes
    external = f", {size(s.external_bytes)} of it in side files" if s.external_bytes else ""
    rows: list[Sequence[str]] = [(k, size(n), f"{n / total:.1%}") for k, n in parts.items() if n]
    yield f"Size: {size(total)}{external}", rows
    largest = s.largest_tensors[:5]
    yield (
        "Largest tensors",
        [(t.name, t.type + describe_shape(t.shape), size(t.byte_count)) for t in largest],
    )
    yield "Operators", [(operator, f"{count:,}") for operator, count in s.op_type_counts.items()]
    yield (
        "Subgraphs",
        [(g.owner, f"depth {g.depth}", f"{g.node_count:,} nodes") for g in s.subgraphs],
    )
    yield "Metadata", list(s.model_metadata_props.items())


def _print(sections: list[Section]) -> None:
    for number, (title, rows) in enumerate(section for section in sections if section[1]):
        cells = [[_cell(text) for text in row] for row in rows[:MOST_ROWS]]
        if number:
            show("")
        if sys.stdout.isatty():
            _print_table(printable(title), cells)
        else:
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            show(title)
            for row in cells:
                show("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
        if len(rows) > MOST_ROWS:
            show(f"  and {len(rows) - MOST_ROWS:,} more; --json lists all")


def _cell(text: str) -> str:
    return printable(text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "...")


def _print_table(title: str, cells: list[list[str]]) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for column in range(len(cells[0])):
        table.add_column(style="" if column else "cyan", overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))  # A Text is never read as markup.
    Console().print(Text(title, "bold"), Padding(table, (0, 2), expand=False))

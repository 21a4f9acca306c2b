"""ort-convert inspect"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ort_convert.cli import options
from ort_convert.cli.output import counted, say, show_json, size, with_remedy
from ort_convert.cli.tables import Section, print_sections
from ort_convert.errors import naming

if TYPE_CHECKING:
    from ort_convert.examining.inspecting.summary import Summary
    from ort_convert.results import ProviderEstimate

HELP = "describe a model: its inputs, outputs, operators, weights, multiply-adds and memory"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or .ort file")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--graph", action="store_true", help="print the graph as Graphviz DOT")
    options.add_conversion(
        parser,
        "--provider estimates which nodes that provider takes, and --graph colours its partitions. "
        "An .onnx file is then judged as to-ort would write it with these flags. --dim and --shape "
        "give the sizes for the multiply-adds and the estimate of memory.",
    )


def run(arguments: Namespace) -> int:
    from ort_convert.api.examine import draw, inspect

    keywords = options.keywords(arguments)
    with naming(arguments.model):
        if arguments.graph:
            print(draw(arguments.model, **keywords), flush=True)
            return 0
        summary = inspect(arguments.model, **keywords)
    if arguments.json:
        show_json(summary)
    elif not summary.proto_parse_error:
        print_sections(_sections(arguments.model, summary))
    error = summary.proto_parse_error or summary.parse_error or summary.provider_error
    if error:
        say(f"error: {arguments.model}: {error}")
    return int(bool(error))


def _sections(name: str, s: "Summary") -> Iterator[Section]:
    from ort_convert.graph.value_types import describe_shape

    form = f"ORT version {s.format_version}, weights aligned to {s.alignment}"
    runs_on = f"ONNX Runtime {s.oldest_runtime} or later"
    facts = {
        "format": f"{form if s.alignment else 'ONNX'}, IR version {s.ir_version}",
        "producer": f"{s.producer_name} {s.producer_version}".strip(),
        "description": s.model_doc_string,
        "opsets": ", ".join(f"{o.domain or 'ai.onnx'} {o.version}" for o in s.opset_import),
        "nodes": f"{s.graph_node_count:,}",
        "initializers": f"{s.initializer_count + s.sparse_initializer_count:,}",
        "functions": f"{s.functions_count or ''}",
        "runs on": runs_on if s.oldest_runtime else "see `validate`",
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
    largest = s.largest_tensors
    rows = [(t.name, t.type + describe_shape(t.shape), size(t.byte_count)) for t in largest]
    yield "Largest tensors", rows
    yield _costs(s)
    if m := s.memory:
        rough = "" if m.is_complete else ", without values whose size depends on the data"
        later = f"{size(m.loading_bytes)} while loading, {size(m.later_bytes)} in later runs"
        rows = [(v.name, v.type + describe_shape(v.shape), size(v.byte_count)) for v in m.values]
        yield f"Estimated peak of memory: {size(m.peak_bytes)} ({later}){rough}", rows
    yield "Operators", [(operator, f"{count:,}") for operator, count in s.op_type_counts.items()]
    rows = [(g.owner, f"depth {g.depth}", f"{g.node_count:,} nodes") for g in s.subgraphs]
    yield "Subgraphs", rows
    yield "Metadata", list(s.model_metadata_props.items())
    if s.provider:
        yield from _provider_sections(s.provider, s.multiply_adds_exact)


def _costs(s: "Summary") -> Section:
    weights = sum(s.weight_bytes.values())
    rows: list[Sequence[str]] = [
        (
            cost.op_type,
            size(cost.byte_count),
            _share(cost.byte_count, weights),
            f"{cost.multiply_adds:,}" if cost.multiply_adds else "",
            _share(cost.multiply_adds, s.multiply_adds) if cost.multiply_adds else "",
        )
        for cost in s.operator_costs
    ]
    rough = "" if s.multiply_adds_exact else ", with each open size as 1"
    return f"Weights and multiply-adds by operator: {s.multiply_adds:,} in all{rough}", rows


def _provider_sections(p: "ProviderEstimate", is_exact: bool) -> Iterator[Section]:
    taken = p.supported_node_count
    sizes = ", ".join(str(n) for n in sorted((q.node_count for q in p.partitions), reverse=True))
    rows: list[Sequence[str]] = [
        ("nodes", f"{taken:,} of {p.node_count:,} ({_share(taken, p.node_count)})"),
        ("partitions", f"{len(p.partitions):,}" + f" (nodes: {sizes})" * bool(sizes)),
    ]
    if p.multiply_add_share is not None:
        rough = "" if is_exact else ", with each open size as 1"
        rows.append(("multiply-adds", f"{p.multiply_add_share:.1%}{rough}"))
    yield f"Taken by {p.name} (an estimate: no device is asked)", rows
    rows = [
        (r.op_type, counted(r.node_count, "node"), with_remedy(r.reason, r.remedy))
        for r in p.refusals
    ]
    yield "Left to the CPU", rows


def _share(part: int, whole: int) -> str:
    return f"{part / (whole or 1):.1%}"

"""Learn what an onnxruntime wheel accepts by loading models of one node in it.

The models are encoded here by hand, since the old wheels' environments have no onnx.
"""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

ELEMENTS = [
    "undefined",
    "float",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "double",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
    "float8e4m3fn",
    "float8e4m3fnuz",
    "float8e5m2",
    "float8e5m2fnuz",
]
NO_KERNEL = re.compile(r"Could not find an implementation|of operator .* is invalid|REWRITTEN")
NO_SCHEMA = re.compile(r"No Op registered|is not a registered")


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def type_proto(name: str) -> bytes:
    kind, _, inner = name[:-1].partition("(")
    if kind == "map":
        key, value = re.findall(r"(\w+), ?(?:tensor\()?(\w+)", inner)[0]
        return field(5, field(1, ELEMENTS.index(key)) + field(2, type_proto(f"tensor({value})")))
    if kind in ("seq", "optional"):
        return field(4 if kind == "seq" else 9, field(1, type_proto(inner)))
    return field(1 if kind == "tensor" else 8, field(1, ELEMENTS.index(inner)))


def load_error(
    opsets: dict[str, int], node: bytes, inputs: dict[str, str] | None = None, keeps: str = ""
) -> str:
    """Why a model of one node with the output `y` does not load, or "".

    The runtime inlines or casts a node without a kernel, so `keeps` names the one to remain.
    """
    graph = field(1, node) + field(2, "probe") + field(12, field(1, "y"))
    for name, type_name in (inputs or {"x": "tensor(float)"}).items():
        graph += field(11, field(1, name) + field(2, type_proto(type_name)))
    imports = b"".join(field(8, field(1, d) + field(2, v)) for d, v in opsets.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "saved.onnx")
        options.optimized_model_filepath = str(saved) if keeps else ""
        try:
            model = field(1, 7) + field(7, graph) + imports
            onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            return str(error)
        data = saved.read_bytes() if keeps else b""
    return "REWRITTEN" if keeps and (field(4, keeps) not in data or b"Inserted" in data) else ""


def probe(schema: dict[str, Any], bound: dict[str, str], extra_attribute: str = "") -> str:
    """Load the operator with every input, and with a dummy for each attribute that it needs."""
    inputs = {f"x{n}": bound.get(p[1], p[1]) for n, p in enumerate(schema["inputs"])}
    node = b"".join(field(1, name) for name in inputs) + field(2, "y")
    node += b"".join(field(2, f"y{index}") for index in range(1, schema["arity"][2]))
    node += field(4, schema["name"]) + field(7, schema["domain"])
    dummies = {2: field(3, 1), 3: field(4, ""), 7: field(8, 1), 8: field(9, "")}
    for name, (kind, required, _) in schema["attributes"].items():
        if required or name == extra_attribute:
            node += field(5, field(1, name) + dummies.get(kind, b"") + field(20, kind))
    opsets = {"": 13, schema["domain"]: schema["since"]}
    reader, writer = os.pipe()
    if os.fork() == 0:  # A dummy can crash the runtime.
        try:
            os.write(writer, load_error(opsets, node, inputs, schema["name"]).encode()[:4000])
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read().decode(errors="replace")
    os.wait()
    return answer


def narrow_by_probing(successor: dict[str, Any], opsets: dict[str, int]) -> dict[str, Any]:
    """Remove from the next release's description all that this wheel is seen to lack."""
    identity = field(1, "x") + field(2, "y") + field(4, "Identity")
    lacking = [
        element
        for element in ELEMENTS[17:]
        if load_error({"": opsets[""]}, identity, {"x": f"tensor({element})"})
    ]

    def known(constraints: dict[str, list[str]]) -> dict[str, list[str]]:
        return {
            name: [t for t in types if not any(f"({element})" in t for element in lacking)]
            for name, types in constraints.items()
        }

    schemas, kernels = [], []
    for schema in successor["schemas"]:
        schema["types"] = known(schema["types"])
        if not all(schema["types"].values()) or not _narrow_schema(schema):
            continue
        schemas.append(schema)
        for domain, name, first, last, constraints in successor["kernels"]:
            since = schema["since"]
            covers = first == since or first < since <= last < 2**31 - 1
            if (domain, name) == (schema["domain"], schema["name"]) and covers:
                kept = _narrow_kernel(schema, known(constraints))
                if all(kept.values()):
                    kernels.append([domain, name, since, since, kept])
    return {"opsets": opsets, "schemas": schemas, "kernels": kernels}


def _first_types(constraints: dict[str, list[str]]) -> dict[str, str]:
    return {
        name: "tensor(float)" if "tensor(float)" in types else types[0]
        for name, types in constraints.items()
    }


def _narrow_schema(schema: dict[str, Any]) -> bool:
    bound = _first_types(schema["types"])
    error = probe(schema, bound)
    if found := re.search(r"input size \d+ not in range \[min=\d+, max=(\d+)", error):
        schema["arity"][1] = int(found[1])
        del schema["inputs"][int(found[1]) :]
    for name in list(schema["attributes"]):
        if f"Unrecognized attribute: {name} " in probe(schema, bound, name):
            del schema["attributes"][name]
    return not NO_SCHEMA.search(error)


def _narrow_kernel(schema: dict[str, Any], kernel: dict[str, list[str]]) -> dict[str, list[str]]:
    """Vary one input type at a time, and drop those for which the wheel finds no kernel."""
    if not all(kernel.values()):
        return kernel
    bound = _first_types(schema["types"] | kernel)
    of_inputs = {parameter[1] for parameter in schema["inputs"]}
    # The dummy attributes decide the other outputs' types: they may not suit this kernel.
    for name in kernel.keys() - of_inputs:
        if len(schema["types"].get(name, ())) > 1 and bound[name] != "tensor(float)":
            return kernel
    return {
        name: [t for t in types if not NO_KERNEL.search(probe(schema, bound | {name: t}))]
        if name in of_inputs
        else types
        for name, types in kernel.items()
    }

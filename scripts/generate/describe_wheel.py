"""Write what the installed onnxruntime wheel knows to a JSON file: OUT [SUCCESSOR | --kernels].

catalogue.py runs this under each release, in an environment that has no onnx.
The wheels of 1.15 list nothing: they take the next release's description as an argument.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from scripts.generate.probe_wheel import field, load_error, narrow_by_probing


def newest_opset(domain: str) -> int:
    """A wheel can hold the schemas of an opset that it does not accept yet, so ask it."""
    identity = field(1, "x") + field(2, "y") + field(4, "Identity")
    versions = (v for v in range(60, 0, -1) if not load_error({"": 13, domain: v}, identity))
    return next(versions)


def takes_any_attribute(schema: Any) -> bool:
    node = field(1, "x") * schema.min_input + field(2, "y")
    node += b"".join(field(2, f"y{index}") for index in range(1, schema.min_output))
    node += field(4, schema.name) + field(7, schema.domain)
    node += field(5, field(1, "unheard_of") + field(3, 1) + field(20, 2))
    error = load_error({"": 13, schema.domain: schema.since_version}, node)
    return "Unrecognized attribute" not in error


def describe_parameter(parameter: Any) -> list[Any]:
    return [parameter.name, parameter.typeStr, int(parameter.option), parameter.isHomogeneous]


def describe_schema(schema: Any) -> dict[str, Any]:
    return {
        "domain": schema.domain,
        "name": schema.name,
        "since": schema.since_version,
        "deprecated": schema.deprecated,
        "open": not schema.deprecated and takes_any_attribute(schema),
        "inputs": [describe_parameter(parameter) for parameter in schema.inputs],
        "outputs": [describe_parameter(parameter) for parameter in schema.outputs],
        "arity": [schema.min_input, schema.max_input, schema.min_output, schema.max_output],
        "types": {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints},
        "attributes": {
            name: [int(attribute.type), attribute.required, attribute._default_value.hex()]
            for name, attribute in schema.attributes.items()
        },
    }


def list_kernels() -> list[list[Any]]:
    return [
        [kernel.domain, kernel.op_name, *kernel.version_range, kernel.type_constraints]
        for kernel in native.get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
    ]


def describe() -> dict[str, Any]:
    onnxruntime.set_default_logger_severity(4)
    if not hasattr(native, "get_all_operator_schema"):
        successor = json.loads(Path(sys.argv[2]).read_text())
        opsets = {domain: newest_opset(domain) for domain in successor["opsets"]}
        return narrow_by_probing(successor, opsets)
    schemas = [describe_schema(schema) for schema in native.get_all_operator_schema()]
    opsets = {domain: newest_opset(domain) for domain in {s["domain"] for s in schemas}}
    return {"opsets": opsets, "schemas": schemas, "kernels": list_kernels()}


if __name__ == "__main__":
    description = {"kernels": list_kernels()} if "--kernels" in sys.argv else describe()
    Path(sys.argv[1]).write_text(json.dumps(description))

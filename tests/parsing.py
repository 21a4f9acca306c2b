"""ONNX's text form, in every onnx that we support."""

import re

import onnx

NAMED, ABSENT = "__names__", "__absent__"


def parse_model(text):
    """onnx 1.17 reads neither `[name]` before a node nor `""` for a value that is left out.

    Both therefore pass through the parser inside identifiers.
    """
    try:
        return onnx.parser.parse_model(text)
    except onnx.parser.ParseError:
        inputs_or_outputs = r'\([^()]*\)|(?:""[\w\s,]*)+='
        text = re.sub(inputs_or_outputs, lambda found: found[0].replace('""', ABSENT), text)
        text = re.sub(r"(?<=[\s{])\[(\w+)\]\s+(?=\w[\w\s,]*=)", rf"\1{NAMED}", text)
    result = onnx.parser.parse_model(text)
    for body in (result.graph, *result.functions):
        _restore(body)
    return result


def _restore(body):
    for node in body.node:
        if node.output and NAMED in node.output[0]:
            node.name, node.output[0] = node.output[0].split(NAMED)
        for names in (node.input, node.output):
            names[:] = ["" if name == ABSENT else name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _restore(attribute.g)

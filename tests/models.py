"""Small ONNX models from text, for tests of rules and of the engine."""

import textwrap

import onnx

import rewritelang


def model(signature, body, constants="", opset=18):
    declared = f"<{constants}>" if constants else ""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]>'
    return onnx.parser.parse_model(f"{header} g {signature} {declared} {{ {body} }}")


def rules(text):
    return rewritelang.parse(textwrap.dedent(text))


def op_types(result):
    return [node.op_type for node in result.model.graph.node if node.op_type != "Constant"]

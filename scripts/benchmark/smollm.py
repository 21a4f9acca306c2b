"""SmolLM2 as an ONNX decoder with a cache, built from its published weights without PyTorch."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # It teaches numpy the weights' bfloat16.
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, GROUPS, WIDTH, ROTATION_BASE = 30, 3, 64, 100_000
CONSTANTS = {"heads": [1, 0, -1, WIDTH], "grouped": [1, GROUPS, 3, -1, WIDTH], "joined": [1, 0, -1]}
CONSTANTS |= {"ungrouped": [1, 3 * GROUPS, -1, WIDTH], "two": [2]}


def _norm(x: str, y: str, gain: str) -> str:
    return f"""{y}q = Mul({x}, {x}) {y}m = ReduceMean<axes = [-1]>({y}q) {y}e = Add({y}m, epsilon)
        {y}r = Sqrt({y}e) {y}n = Div({x}, {y}r) {y} = Mul({y}n, {gain}) """


def _heads(x: str, y: str, weights: str) -> str:
    return f"""{y}p = MatMul({x}, {weights}) {y}s = Reshape({y}p, heads)
        {y} = Transpose<perm = [0, 2, 1, 3]>({y}s) """


def _rotated(x: str, y: str) -> str:
    return f"""{y}a, {y}b = Split<axis = 3>({x}) {y}n = Neg({y}b)
        {y}t = Concat<axis = 3>({y}n, {y}a) {y}c = Mul({x}, cos) {y}s = Mul({y}t, sin)
        {y} = Add({y}c, {y}s) """


def _layer(number: int) -> str:
    """`@` stands for the layer in the names of its values and weights."""
    text = _norm("IN", "@in", "@input_layernorm")
    text += "".join(_heads("@in", f"@{part}_", f"@{part}_proj") for part in "qkv")
    text += _rotated("@q_", "@Q") + _rotated("@k_", "@K")
    text += """@keys = Concat<axis = 2>(@past_keys, @K)
        @values = Concat<axis = 2>(@past_values, @v_)
        @qg = Reshape(@Q, grouped) @kg = Unsqueeze(@keys, two) @vg = Unsqueeze(@values, two)
        @kt = Transpose<perm = [0, 1, 2, 4, 3]>(@kg) @s = MatMul(@qg, @kt) @t = Mul(@s, scale)
        @m = Add(@t, mask) @p = Softmax(@m) @o = MatMul(@p, @vg) @u = Reshape(@o, ungrouped)
        @w = Transpose<perm = [0, 2, 1, 3]>(@u) @j = Reshape(@w, joined) @a = MatMul(@j, @o_proj)
        @h = Add(IN, @a) """
    text += _norm("@h", "@mid", "@post_attention_layernorm")
    text += """@g = MatMul(@mid, @gate_proj) @e = Sigmoid(@g) @f = Mul(@g, @e)
        @up = MatMul(@mid, @up_proj) @b = Mul(@f, @up) @d = MatMul(@b, @down_proj)
        OUT = Add(@h, @d) """
    return (
        text.replace("@", f"l{number}_")
        .replace("IN", f"x{number}")
        .replace("OUT", f"x{number + 1}")
    )


def _caches() -> list[str]:
    return [f"l{n}_past_{kind}" for n in range(LAYERS) for kind in ("keys", "values")]


def write(path: Path) -> None:
    caches = ", ".join(f"float[1, {GROUPS}, past, {WIDTH}] {name}" for name in _caches())
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> smollm (int64[1, n] ids, float[n, {WIDTH}] cos,
        float[n, {WIDTH}] sin, float[n, total] mask, {caches}) => (float[1, n, words] logits) {{
        x0 = Gather(embed_tokens, ids) {"".join(map(_layer, range(LAYERS)))}
        {_norm(f"x{LAYERS}", "last", "norm")} head = Transpose(embed_tokens)
        logits = MatMul(last, head) }}"""
    )
    arrays: dict[str, Any] = {name: np.array(value, np.int64) for name, value in CONSTANTS.items()}
    arrays |= {"epsilon": np.array(1e-5, np.float32), "scale": np.array(WIDTH**-0.5, np.float32)}
    for key, array in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        parts = key.split(".")
        name = f"l{parts[2]}_" * (parts[1] == "layers") + parts[-2]
        arrays[name] = (array.T if name.endswith("_proj") else array).astype(np.float32)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays.values(), arrays))
    onnx.save(model, path)


def feeds(ids: list[int]) -> dict[str, Any]:
    """A whole text at once, on an empty cache."""
    angles = np.outer(range(len(ids)), ROTATION_BASE ** -(np.arange(0, WIDTH, 2) / WIDTH))
    given = {"cos": np.cos(np.tile(angles, 2)), "sin": np.sin(np.tile(angles, 2))}
    given["mask"] = np.triu(np.full((len(ids), len(ids)), -1e9), 1)
    given |= dict.fromkeys(_caches(), np.zeros((1, GROUPS, 0, WIDTH)))
    return {name: x.astype(np.float32) for name, x in given.items()} | {
        "ids": np.array([ids], np.int64)
    }

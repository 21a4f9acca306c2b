"""What smaller weights cost on real text, beside the runtime's own quantiser.

It writes its rows to tasks.json. The text is Python's language reference,
© Python Software Foundation, which comes with Python.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ort_convert
from scripts.benchmark import smollm
from scripts.benchmark.measuring import MODELS
from scripts.benchmark.session import open_session
from scripts.common.cases import outputs_of

SENTENCES, PASSAGES, TOKENS = 300, 8, 128
Row = list[str]


def sentences() -> list[str]:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,-]{50,160}\.", text)
    return list(dict.fromkeys(found))[:SENTENCES]


def variants(source: Path) -> Iterator[tuple[str, Path]]:
    """The float file comes first. The official quantiser is tuned as its documentation advises."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    file, quantized = Path("variant.ort"), Path("quantized.onnx")
    form: Any
    for form in (None, "float16", "int8", "int4"):
        ort_convert.to_ort(source, file, weights=form, supplement=False)
        yield form or "float", file
    logging.disable(logging.WARNING)
    quantization.quant_pre_process(source, quantized, skip_symbolic_shape=True)
    quantization.quantize_dynamic(quantized, quantized, per_channel=True)
    yield "official int8", quantized
    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(quantized), False)
    yield "official int4", quantized


def tokenizer_of(repository: str) -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = None
    return tokenizer.compile()


def megabytes(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.0f} MB"


def similarity() -> Iterator[Row]:
    tokenizer, exact = tokenizer_of(MODELS["minilm"][0]), None
    texts = [np.array([tokenizer.encode(sentence).ids], np.int64) for sentence in sentences()]
    for name, file in variants(Path(hf_hub_download(*MODELS["minilm"]))):
        session = open_session(str(file))
        fed = (
            {"input_ids": x, "attention_mask": x * 0 + 1, "token_type_ids": x * 0} for x in texts
        )
        vectors = np.array([outputs_of(session, feeds)[0][0].mean(0) for feeds in fed])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        cosines = vectors @ vectors.T - 2 * np.eye(len(vectors))
        exact = cosines if exact is None else exact
        pairs = np.triu_indices(len(vectors), 1)
        correlation = np.corrcoef(cosines[pairs], exact[pairs])[0, 1]
        same = np.mean(cosines.argmax(1) == exact.argmax(1))
        yield ["MiniLM", name, megabytes(file), f"{same:.3f}", f"correlation {correlation:.4f}"]


def next_token() -> Iterator[Row]:
    smollm.write(source := Path("smollm.onnx"))
    ids = tokenizer_of(smollm.REPOSITORY).encode(" ".join(sentences())).ids
    passages, exact = np.reshape(ids[: PASSAGES * TOKENS], (PASSAGES, TOKENS)), None
    for name, file in variants(source):
        session, choices, surprise = open_session(str(file)), [], []
        for passage in passages:
            logits = outputs_of(session, smollm.feeds(passage.tolist()))[0][0, :-1]
            logits -= logits.max(1, keepdims=True)
            choices.append(logits.argmax(1))
            surprise.append(np.log(np.exp(logits).sum(1)) - logits[range(TOKENS - 1), passage[1:]])
        exact = choices if exact is None else exact
        same, perplexity = np.mean(np.equal(choices, exact)), np.exp(np.mean(surprise))
        yield ["SmolLM2", name, megabytes(file), f"{same:.3f}", f"perplexity {perplexity:.1f}"]


if __name__ == "__main__":
    rows = [
        ["model", "weights", "size", "same choice as float", "and"],
        *similarity(),
        *next_token(),
    ]
    Path("tasks.json").write_text(json.dumps(rows))

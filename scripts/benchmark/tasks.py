"""What smaller weights cost on real text, beside the runtime's own quantiser.

Given a task's name, it writes its rows to tasks.json. The text is Python's language
reference, © Python Software Foundation, which comes with Python.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ort_convert
from ort_convert.running.measures import dot_products
from scripts.benchmark import smollm
from scripts.benchmark.measuring import MODELS
from scripts.benchmark.session import open_session
from scripts.common.cases import outputs_of

SENTENCES, PASSAGES, TOKENS = 300, 8, 128
SAMPLED_SENTENCES, SAMPLED_PASSAGES = 128, 32
Row = dict[str, Any]
Feeds = dict[str, Any]


def reference() -> str:
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())


def judged_sentences() -> list[str]:
    found = re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,-]{50,160}\.", reference())
    return list(dict.fromkeys(found))[:SENTENCES]


def other_sentences() -> list[str]:
    """The text to calibrate on. It holds none of the sentences that judge."""
    found = re.findall(r"(?<=\. )[A-Z][a-z][^.*=|>]{50,200}\.", reference())
    judged = judged_sentences()
    return [text for text in dict.fromkeys(found) if not any(each in text for each in judged)]


def variants(source: Path, samples: list[Feeds]) -> Iterator[tuple[str, Path]]:
    """The float file comes first. The official quantiser is tuned as its documentation advises."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    file, quantized = Path("variant.ort"), Path("quantized.onnx")
    form: Any
    for form in (None, "float16", "int8", "int4"):
        ort_convert.to_ort(source, file, weights=form, supplement=False)
        yield form or "float", file
        if form in ("int8", "int4"):
            ort_convert.to_ort(source, file, weights=form, calibrate=samples, supplement=False)
            yield f"{form}, calibrated", file
    logging.disable(logging.WARNING)
    quantization.quant_pre_process(source, quantized, skip_symbolic_shape=True)
    quantization.quantize_dynamic(quantized, quantized, per_channel=True)
    yield "Official, 8 bits", quantized
    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(quantized), False)
    yield "Official, 4 bits", quantized


def tokenizer_of(repository: str) -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = None
    return tokenizer.compile()


def similarity() -> Iterator[Row]:
    tokenizer, exact = tokenizer_of(MODELS["minilm"][0]), None

    def feeds(sentence: str) -> Feeds:
        ids = np.array([tokenizer.encode(sentence).ids], np.int64)
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    samples = list(map(feeds, other_sentences()[:SAMPLED_SENTENCES]))
    for name, file in variants(Path(hf_hub_download(*MODELS["minilm"])), samples):
        session = open_session(str(file))
        states = [outputs_of(session, feeds(text))[0][0] for text in judged_sentences()]
        vectors = np.array([state.mean(0) for state in states])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        nearest = (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)
        exact = exact or (states, nearest)
        error, same = dot_products(exact[0], states).relative_error, np.mean(nearest == exact[1])
        yield {"name": name, "bytes": file.stat().st_size, "same": same, "loss": error}


def next_token() -> Iterator[Row]:
    smollm.write(source := Path("smollm.onnx"))
    tokenizer, exact = tokenizer_of(smollm.REPOSITORY), None

    def passages(sentences: list[str], count: int) -> Any:
        ids = tokenizer.encode(" ".join(sentences)).ids
        return np.reshape(ids[: count * TOKENS], (count, TOKENS))

    samples = [smollm.feeds(ids.tolist()) for ids in passages(other_sentences(), SAMPLED_PASSAGES)]
    for name, file in variants(source, samples):
        session, choices, surprise = open_session(str(file)), [], []
        for passage in passages(judged_sentences(), PASSAGES):
            logits = outputs_of(session, smollm.feeds(passage.tolist()))[0][0, :-1]
            logits -= logits.max(1, keepdims=True)
            choices.append(logits.argmax(1))
            surprise.append(np.log(np.exp(logits).sum(1)) - logits[range(TOKENS - 1), passage[1:]])
        exact = choices if exact is None else exact
        same, perplexity = np.mean(np.equal(choices, exact)), float(np.exp(np.mean(surprise)))
        yield {"name": name, "bytes": file.stat().st_size, "same": same, "loss": perplexity}


if __name__ == "__main__":
    task = {"similarity": similarity, "next_token": next_token}[sys.argv[1]]
    Path("tasks.json").write_text(json.dumps(list(task())))

"""What counts as a waveform, and what its spectrum forgives."""

import numpy as np
import pytest

from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import Source
from ort_convert.running.accuracy import Accuracy
from tests.support import floats, model

TIME = np.arange(8192)
TONE = np.float32(np.sin(TIME * 0.1) / 2 * (TIME < 4096))[None]  # A pause follows the tone.
VOCODER = "ConvTranspose<strides = [8]>(x, x)"


def measured(name, node, expected, actual):
    proto = model(f"g (float[] x) => (float[] {name}) {{ {name} = {node} }}")
    accuracy = Accuracy(read_onnx(Source.of_bytes(proto.SerializeToString())).model.graph)
    accuracy.add("", {name: expected}, {name: actual})
    return accuracy


@pytest.mark.parametrize(
    ("name", "node", "value", "is_sound"),
    [
        ("waveform", "Neg(x)", TONE, True),
        ("audio", "Neg(x)", TONE[0], True),
        ("pcm", "Neg(x)", np.int16(TONE * 30000), True),
        ("y", VOCODER, np.tile(TONE, (3, 2, 1)), True),
        ("y", VOCODER, TONE[..., None], True),
        ("y", "Neg(x)", TONE, False),
        ("y", "ConvTranspose<strides = [2, 2]>(x, x)", TONE, False),
        ("y", VOCODER, TONE * 9, False),
        ("y", VOCODER, np.tile(TONE, (1, 8, 1)), False),
        ("logits", VOCODER, TONE, False),
        ("speech_probs", VOCODER, TONE, False),
        ("audio_features", VOCODER, TONE, False),
        ("audio", "MatMul(x, x)", TONE, False),
        ("audio", VOCODER, TONE[:, :512], False),
        ("audio", VOCODER, abs(TONE), False),
    ],
)
def test_only_a_waveform_may_change_its_phase(name, node, value, is_sound):
    assert measured(name, node, value, -value).error == pytest.approx(0 if is_sound else 2)


@pytest.mark.parametrize(
    "ruined",
    [TONE * 0, TONE / 2, TONE[:, ::-1], TONE.clip(-0.3, 0.3), TONE + floats(1, 8192) / 100],
    ids=["silent", "quiet", "reversed", "clipped", "hissing"],
)
def test_a_ruined_waveform_is_far_off(ruined):
    assert measured("audio", "Neg(x)", TONE, ruined).error > 0.2

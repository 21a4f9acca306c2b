"""Recognise a waveform, and give its spectrum. A shift of phase is large, and nobody hears it."""

import re
from typing import Any

import numpy as np

from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.model import Graph
from ort_convert.graph.walk import all_operations

SOUND_WORDS = re.compile("audio|wav|pcm|speech|sound", re.IGNORECASE)
OTHER_WORDS = re.compile("feat|embed|hidden|latent|state|mel|spec|mask", re.IGNORECASE)
WINDOW, HOP, BANDS = 1024, 256, 40
LINEAR_BINS = 16  # Below this bin the bands are about equally wide, as on the mel scale.
LOUDNESS = 0.3  # Loudness grows as this power of the energy, so a hiss in a pause counts.
LEAST_LENGTH, MOST_CHANNELS = 2 * WINDOW, 2
MOST_OFFSET, LEAST_CROSSINGS = 0.25, 0.005  # Sound swings around zero, and crosses it often.


def is_waveform(graph: Graph, name: str, value: Any) -> bool:
    """The values must look like sound, and the name or a vocoder's layer must say that they are."""
    if not isinstance(value, np.ndarray) or not (value.dtype.kind == "f" or value.dtype == "int16"):
        return False
    if OTHER_WORDS.search(name) or not value.size or max(value.shape, default=0) < LEAST_LENGTH:
        return False
    signals, batch = _signals(value), 1 if len(value) == max(value.shape) else len(value)
    return bool(
        len(signals) <= batch * MOST_CHANNELS
        and np.isfinite(signals).all()
        and abs(signals.mean()) < MOST_OFFSET * signals.std()
        and np.diff(signals > 0).mean() >= LEAST_CROSSINGS
        and (SOUND_WORDS.search(name) or (abs(signals).max() <= 1 and _upsamples_time(graph)))
    )


def _upsamples_time(graph: Graph) -> bool:
    layers = (each for each in all_operations(graph) if each.op_type == "ConvTranspose")
    return any(np.frombuffer(layer.get("strides", b""), np.int64).size == 1 for layer in layers)


def _signals(waveform: Array) -> Array:
    """One row for each channel of each item of the batch. The longest axis is time."""
    moved = np.moveaxis(waveform, int(np.argmax(waveform.shape)), -1)
    return moved.reshape(-1, moved.shape[-1]).astype(np.float64)


def spectrum(waveform: Array) -> Array:
    """The loudness of each band of frequencies, in each short window of each signal."""
    padded = np.pad(_signals(waveform), [(0, 0), (WINDOW // 2, WINDOW // 2)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW, -1)[:, ::HOP]
    starts = np.geomspace(LINEAR_BINS, LINEAR_BINS + WINDOW // 2, BANDS, endpoint=False)
    with np.errstate(all="ignore"):
        energy = abs(np.fft.rfft(windows * np.hanning(WINDOW), norm="ortho")) ** 2
        bands = np.add.reduceat(energy, starts.round().astype(int) - LINEAR_BINS, -1)
    return np.asarray(bands**LOUDNESS)

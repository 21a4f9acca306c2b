"""`verify --run` makes up inputs that reach all of a model: lengths, caches and long signals."""

import numpy as np
import pytest

from tests.examining.verifying.support import assert_tells_apart, unary
from tests.support import floats, model, needs


@pytest.mark.parametrize(
    ("operator", "gates", "steps", "kind"),
    [
        ("LSTM", 4, "T, 1", "int32[1]"),
        ("GRU", 3, "?, ?", "int64[?]"),
        ("RNN", 1, "T, B", "float[B]"),
        ("LSTM", 4, "300, 2", "int32[2]"),
    ],
)
def test_a_recurrent_layer_runs_to_the_end_of_its_sequence(operator, gates, steps, kind):
    def build(k):
        """The recurrent weights do nothing in the first step, and the last row needs them all."""
        return model(
            f"""g (float[{steps}, 3] x, {kind} n) => (float[?, ?, ?] y) {{
                l = Cast<to = 6>(n) all = {operator}<hidden_size = 2>(x, w, r, "", l)
                y = Gather(all, last) }}""",
            w=floats(1, 2 * gates, 3),
            r=floats(1, 2 * gates, 2) * np.float32(k),
            last=-1,
        )

    assert "lengths" in assert_tells_apart(build, 0.5, -0.5).input_sets


def test_lengths_and_other_integers_each_get_what_the_source_takes():
    def build(k):
        return model(
            """g (float[40, 1, 3] x, int32[1] n, int64[1] voice) => (float[?, ?, ?] y) {
                v = Gather(voices, voice) a = Add(x, v) all = RNN<hidden_size = 2>(a, w, r, "", n)
                y = Gather(all, last) }""",
            voices=floats(2, 3),
            w=floats(1, 2, 3),
            r=floats(1, 2, 2) * np.float32(k),
            last=-1,
        )

    assert_tells_apart(build, 0.5, -0.5)


def decoder(k, ids="B, S", mask="B, T", cache="B, 2, P, 4", name="attention_mask", step=False):
    """Only the cache is scaled by `k`. The mask goes into a Concat, which does not broadcast."""
    tokens = "c = Reshape(ids, column) t = Concat<axis = 1>(c, ids) first = Gather<axis = 1>(t, o)"
    return model(
        f"""g (int64[{ids}] ids, int64[{mask}] {name}, int64[{ids}] positions, float[{cache}] past)
            => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] present) {{
            {tokens if step else "first = Identity(ids)"}
            e = Gather(table, first) p = Gather(table, positions) h = Add(e, p)
            q = Transpose<perm = [0, 2, 1, 3]>(h) present = Concat<axis = 2>(past, q)
            old = Mul(past, k) values = Concat<axis = 2>(old, q)
            f = Cast<to = 1>({name}) u = Unsqueeze(f, axes) heads = Concat<axis = 1>(u, u)
            masked = Concat<axis = 3>(values, heads)
            keys = Transpose<perm = [0, 1, 3, 2]>(present) s = MatMul(q, keys)
            a = Softmax(s) y = MatMul(a, masked) }}""",
        table=floats(50, 2, 4),
        k=np.float32(k),
        axes=[1, 3],
        column=[-1, 1],
        o=[0],
    )


DECODERS = {
    "named sizes": {},
    "other names": {"name": "visible"},
    "no names": {"ids": "?, ?", "mask": "?, ?", "cache": "?, 2, ?, 4", "name": "m"},
    "one name for two sizes": {"mask": "B, S", "name": "m"},
    "fixed step": {"ids": "1, 1", "mask": "1, T", "cache": "1, 2, P, 4"},
    "fixed total": {"mask": "B, 20"},
    "fixed cache": {"cache": "B, 2, 20, 4"},
    "one token only": {"step": True},
}


@pytest.mark.parametrize("form", DECODERS.values(), ids=DECODERS)
def test_a_decoder_gets_a_mask_that_spans_its_cache(form):
    result = assert_tells_apart(lambda k: decoder(k, **form), 1, 1.1)
    assert {"signed", "large", "small", "positive", "unit"} <= set(result.input_sets)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"P": 30}},
        {"inputs": {"ids": np.array([[4, 5, 6] * 3])}},
        {"inputs": {"past": floats(1, 2, 30, 4)}},
        {"inputs": {"attention_mask": np.ones((1, 30), np.int64)}},
    ],
)
def test_the_rest_of_a_decoders_inputs_fit_what_is_given(options):
    assert_tells_apart(decoder, 1, 1.1, **options)


def test_both_branches_of_a_merged_decoder_get_a_cache_of_several_tokens():
    def build(axis):
        """With a cache, it takes one token. The two axes give the same while the sizes are 1."""
        return model(
            f"""g (int64[B, S] ids, float[B, 1, P, 1] past, bool[1] cached)
                => (float[?, ?, ?, ?] y) {{
                e = Gather(table, ids)
                y = If(cached) <else_branch = e () => (float[?, ?, ?, ?] n) {{ n = Neg(e) }},
                    then_branch = t () => (float[?, ?, ?, ?] r) {{
                        a = Softmax<axis = {axis}>(past) r = Concat<axis = 2>(a, e) }}> }}""",
            table=floats(300, 1, 1),
        )

    assert_tells_apart(build, 2, 3)


def test_fused_attention_gets_a_mask_that_counts_its_cache():
    needs("GroupQueryAttention in float32 with a cache", onnxruntime="1.21")

    def build(k):
        return model(
            """g (float[B, S, 16] x, int64[B, T] seen,
                float[B, 1, P, 16] key, float[B, 1, P, 16] value)
                => (float[?, ?, ?] y, float[?, ?, ?, ?] keys, float[?, ?, ?, ?] values) {
                n = ReduceSum<keepdims = 0>(seen, axes) m = Sub(n, one) used = Cast<to = 6>(m)
                s = Shape(seen) t = Gather(s, one) total = Cast<to = 6>(t) v = Mul(value, k)
                y, keys, values = com.microsoft.GroupQueryAttention
                    <num_heads = 1, kv_num_heads = 1>(x, x, x, key, v, used, total) }""",
            axes=[1],
            one=1,
            k=np.float32(k),
        )

    assert_tells_apart(build, 1, 1.1)


@pytest.mark.parametrize(
    ("window", "shape"), [(400, "B, S"), (400, "S"), (220, "1, S"), (12000, "?, ?")]
)
def test_audio_is_long_enough_for_several_frames(window, shape):
    def build(axis):
        """The two axes give the same for a single frame."""
        return unary(
            f"u = Reshape(x, s) c = Conv<strides = [{window}]>(u, w) y = Softmax<axis = {axis}>(c)",
            f"float[{shape}]",
            "float[?, ?, ?]",
            s=[0 if "," in shape else 1, 1, -1],
            w=floats(1, 1, window) / window,
        )

    assert_tells_apart(build, 2, 1)


def test_audio_that_needs_its_lengths_to_run_at_all():
    def build(k):
        return model(
            """g (float[1, S] x, int64[1] n) => (float[?, ?, ?] y) {
                cut = Slice(x, zero, n, one) u = Unsqueeze(cut, one)
                y = Conv<strides = [320]>(u, w) }""",
            zero=[0],
            one=[1],
            w=floats(1, 1, 400) * np.float32(k),
        )

    assert_tells_apart(build, 1, 1.1)


def test_an_image_model_that_takes_one_size_only():
    def build(k):
        body = "p = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(x) y = Add(p, table)"
        table = floats(14, 14) * np.float32(k)
        return unary(body, "float[N, 1, H, W]", "float[?, ?, ?, ?]", table=table)

    assert_tells_apart(build, 1, 1.1)

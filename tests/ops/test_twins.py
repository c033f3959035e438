"""Each fast form against its plain twin, in values and gradients; and the plain forms against NumPy."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import gptjax
from gptjax.ops.accelerators import splash_attention
from gptjax.ops.attention import blocked_attention, choose_kernel, plain_attention
from gptjax.ops.barriers import recomputed
from gptjax.ops.cross_entropy import Head, chunked_cross_entropy, logsumexp_in_one_pass, plain_cross_entropy
from gptjax.ops.linear import add_bias, embed, embed_by_product, project
from gptjax.ops.mask import Mask
from gptjax.ops.norm import normalize
from gptjax.ops.orthogonalize import orthogonalize, plain_orthogonalize
from gptjax.ops.rotary import plain_turn, turn_by_product

pytestmark = pytest.mark.optimized


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_twins(fast, plain, *inputs):
    @functools.partial(jax.jit, static_argnums=0)
    def value_and_gradients(form, inputs):
        value, pull_back = jax.vjp(form, *inputs)
        return form(*inputs), value, pull_back(jax.random.normal(jax.random.key(0), value.shape))

    found, expected = value_and_gradients(fast, inputs), value_and_gradients(plain, inputs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5), found, expected)


def test_turning_by_a_product():
    assert_twins(turn_by_product, plain_turn, *normal((2, 5, 3, 6), (2, 5, 1, 3), (2, 5, 1, 3)))


def segments(length):
    return np.stack([np.arange(length) // 7, np.arange(length) // (length - 3)]).astype(np.int32)


@pytest.mark.parametrize("window", [None, 1, 3])
def test_plain_attention_is_the_formula(window):
    q, k, v = normal((2, 9, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8))
    expected = np.zeros_like(q)
    for b, t, h in np.ndindex(2, 9, 4):
        seen = [s for s in range(t + 1) if segments(9)[b, s] == segments(9)[b, t]][-(window or 9) :]
        weights = np.exp(k[b, seen, h // 2] @ q[b, t, h] / np.sqrt(8))
        expected[b, t, h] = weights @ v[b, seen, h // 2] / weights.sum()
    np.testing.assert_allclose(plain_attention(q, k, v, Mask(segments(9), window)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "length", "kv_heads", "masked", "window"),
    [
        (blocked_attention, 1, 4, False, None),
        (functools.partial(blocked_attention, block=16), 37, 4, False, None),
        (functools.partial(blocked_attention, block=16), 32, 2, True, None),
        (functools.partial(blocked_attention, block=8), 37, 2, True, 10),
        (functools.partial(blocked_attention, block=8), 24, 4, False, 1),
        (functools.partial(splash_attention, block=128, interpret=True), 256, 4, False, None),
        (functools.partial(splash_attention, block=128, interpret=True), 384, 4, False, 100),
        (functools.partial(splash_attention, interpret=True), 640, 2, True, None),  # One block, in tiles of 128.
    ],
)
def test_attention(kernel, length, kv_heads, masked, window):
    inputs = normal((2, length, 4, 64), *[(2, length, kv_heads, 64)] * 2)
    options = {"mask": Mask(segments(length) if masked else None, window)}
    assert_twins(functools.partial(kernel, **options), functools.partial(plain_attention, **options), *inputs)


@pytest.mark.parametrize(
    ("chunk_logits", "bias", "vocab", "cap", "z_loss", "multiple"),
    [(10**6, False, 5, None, 0, 1), (250, True, 31, 3.0, 0.1, 16), (1, False, 31, None, 0.1, 8)],
)
def test_cross_entropy(chunk_logits, bias, vocab, cap, z_loss, multiple):
    x, table, bias_V = normal((2, 11, 8), (vocab, 8), (vocab,))
    head = Head(table, bias_V if bias else None, cap)
    targets, weights = np.arange(22).reshape(2, 11) * 7 % vocab, np.float32(np.arange(22).reshape(2, 11) % 3 > 0)
    options = {"targets_BT": targets, "weights_BT": weights, "z_loss": z_loss}
    fast = functools.partial(chunked_cross_entropy, **options, chunk_logits=chunk_logits, vocab_multiple=multiple)
    assert_twins(fast, functools.partial(plain_cross_entropy, **options), x, head)

    logits = x @ table.T + bias * bias_V
    logits = cap * np.tanh(logits / cap) if cap else logits
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    assert fast(x, head) == pytest.approx((losses * weights).sum(), rel=1e-5)


@pytest.mark.parametrize(("shift", "cap"), [(-100, None), (0, 15.0)])
def test_cross_entropy_in_bfloat16(shift, cap):
    """Logits near -100, like GPT-2's, would be rounded to steps of 0.5."""
    x, table = normal((2, 32, 16), (1000, 16))
    x[..., 0], table[:, 0], table[:, 1:] = 10, shift / 10, table[:, 1:] / 2
    x, targets = x.astype(jnp.bfloat16), np.arange(64).reshape(2, 32)

    def run(form, x):
        loss, (_, d_head) = jax.jit(jax.value_and_grad(form, (0, 1)))(
            x, Head(table, None, cap), targets, targets * 0 + 1
        )
        return loss, d_head.table_VD

    loss, d_table = run(functools.partial(chunked_cross_entropy, chunk_logits=2**14), x)
    exact, d_exact = run(plain_cross_entropy, np.float32(x))
    assert loss == pytest.approx(float(exact), rel=1e-3)
    assert np.linalg.norm(d_table - d_exact) < 0.01 * np.linalg.norm(d_exact)


def test_logsumexp_in_one_pass():
    logits = normal((3, 4, 50_304))[0] * np.float32([0.01, 3, 1000])[:, None, None] - 100
    logits[:, 0, :60], logits[:, 1, -60:], logits[:, 2] = -np.inf, -np.inf, np.sort(logits[:, 2])
    expected = scipy.special.logsumexp(np.float64(logits), axis=-1)
    np.testing.assert_allclose(logsumexp_in_one_pass(logits), expected, rtol=1e-5)
    assert np.isnan(logsumexp_in_one_pass(np.float32([[[0, np.nan, 1]]])))


def test_z_loss_pulls_the_normaliser_towards_one():
    """Shifting every logit leaves the cross-entropy alone, so that slope is the penalty's: 2 z log Z."""
    head, one = Head(jnp.zeros((7, 2)), jnp.zeros(7)), jnp.ones((1, 1), int)
    gradient = jax.grad(chunked_cross_entropy, 1)(jnp.ones((1, 1, 2)), head, one, one, 0.01)
    assert gradient.bias_V.sum() == pytest.approx(2 * 0.01 * np.log(7), rel=1e-4)


@pytest.mark.parametrize("shape", [(3, 8, 32), (3, 32, 8)])
def test_orthogonalize_treats_each_layer_alone(shape):
    x = normal(shape)[0] * np.float32([1e-4, 1, 100])[:, None, None]
    u, values, vt = np.linalg.svd(np.float64(x), full_matrices=False)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(orthogonalize(x), u * values[:, None] @ vt, atol=1e-4)
    assert np.linalg.norm(orthogonalize(x) - plain_orthogonalize(x), 2, axis=(1, 2)).max() < 0.32
    assert not orthogonalize(np.zeros(shape)).any()


def test_chunked_cross_entropy_never_holds_all_logits():
    B, T, V = 4, 512, 4096
    arguments = jnp.zeros((B, T, 8)), Head(jnp.zeros((V, 8))), jnp.zeros((B, T), int), jnp.ones((B, T))
    loss = functools.partial(chunked_cross_entropy, chunk_logits=B * T * V // 16)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * B * T * V / 4


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_project(shape):
    assert_twins(project, jnp.matmul, *normal((2, 5, shape[0]), shape))


@pytest.mark.parametrize(("centred", "scaled", "biased"), [(True, True, True), (False, True, False), (False,) * 3])
def test_normalize(centred, scaled, biased):
    def plain(x, scale, bias):
        y = x - x.mean(axis=-1, keepdims=True) if centred else x
        y /= jnp.sqrt(jnp.mean(y**2, axis=-1, keepdims=True) + 1e-5)
        return y * (scale if scaled else 1) + (bias if biased else 0)

    def fast(x, scale, bias):
        return normalize(x, scale if scaled else None, bias if biased else None, centred, 1e-5)

    assert_twins(fast, plain, *normal((2, 5, 3, 8), (8,), (8,)))


def test_a_bias_inside_a_recomputed_step():
    fast = recomputed(lambda x, bias: jax.nn.gelu(add_bias(x, bias)))
    assert_twins(fast, lambda x, bias: jax.nn.gelu(x + bias), *normal((2, 5, 8), (8,)))


def test_embedding_by_a_product():
    ids, (table, d_rows) = np.arange(22).reshape(2, 11) % 7, normal((9, 8), (2, 11, 8))
    table, d_rows = (np.float32(x.astype(jnp.bfloat16)) for x in (table, d_rows))
    found, expected = (jax.vjp(lambda t, form=form: form(t, ids), table) for form in (embed_by_product, embed))
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1](d_rows), expected[1](d_rows), atol=1e-6)


@pytest.mark.parametrize(
    "form",
    [
        add_bias,
        lambda x, w: normalize(x, w, None, True, 0.0),
        lambda x, w: normalize(x, None, w, True, 0.0),
        lambda x, w: project(x, jnp.diag(w)),
    ],
    ids=["bias", "norm scale", "norm bias", "matrix"],
)
def test_a_weights_gradient_is_summed_in_float32(form):
    """bfloat16 cannot hold 4,097."""
    x = jnp.tile(jnp.array([1, -1], jnp.bfloat16), (4097, 1))
    y, pull_back = jax.vjp(form, x, jnp.ones(2))
    assert (y.dtype, pull_back(jnp.ones_like(y))[1][0]) == (jnp.bfloat16, 4097)


def test_the_cpus_barriers_stay_on_the_cpu():
    def loss(x, w):
        return blocked_attention(*[project(x, w)] * 3).sum()

    traced = jax.jit(jax.grad(loss, 1)).trace(*normal((1, 4, 2, 16), (16, 8)))
    for platform in ("cpu", "cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("optimization_barrier" in program) == (platform == "cpu")


TPU, H100, T4 = (
    SimpleNamespace(platform=platform, compute_capability=capability)
    for platform, capability in (("tpu", None), ("gpu", "9.0"), ("gpu", "7.5"))
)


@pytest.mark.parametrize(
    ("device", "dtype", "length", "head", "kernel", "reason"),
    [
        (TPU, "float32", 1024, 64, "splash", None),
        (TPU, "bfloat16", 100, 64, "blocked", "multiple of 128"),
        (H100, "bfloat16", 1024, 64, "cudnn", None),
        (H100, "float32", 1024, 64, "blocked", "bfloat16"),
        (H100, "bfloat16", 1024, 20, "blocked", "multiple of 8"),
        (T4, "bfloat16", 1024, 64, "blocked", "Ampere"),
    ],
)
def test_the_kernel_suits_the_device_or_says_why_not(device, dtype, length, head, kernel, reason):
    found, obstacle = choose_kernel("auto", device, dtype, length, head, False)
    assert found == kernel
    assert reason in obstacle if reason else obstacle is None


def test_a_kernel_that_was_asked_for_is_never_swapped_silently():
    with pytest.raises(gptjax.Error, match="needs a TPU"):
        choose_kernel("splash", H100, "bfloat16", 1024, 64, False)

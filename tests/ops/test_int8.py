"""Rounding to int8, and each fast product against NumPy."""

import jax
import numpy as np
import pytest

from gptjax.ops import int8
from gptjax.ops.linear import embed, project, unembed
from gptjax.system import xla_bytes
from gptjax.system.xla_options import CPU_INFERENCE

pytestmark = pytest.mark.optimized
RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(101, 192)))


def by_definition(w):
    rows = np.float64(w.values) * w.scales[:, None]
    return rows if w.centre is None else rows * w.column_scales + w.centre


@pytest.mark.parametrize("rows", [1, 2, int8.MOST_INTEGER_ROWS + 1])
@pytest.mark.parametrize("w", [int8.quantize_matrix(TABLE.T), int8.quantize_table(TABLE + 3)], ids=["matrix", "table"])
def test_every_form_of_the_product(rows, w):
    x = np.float32(np.random.default_rng(rows).normal(size=(1, rows, 192)))
    x[0, 0, 5], x[0, 1:2] = 300, 0  # An outlier, as GPT-2 has, and a row of zeros.
    expected = x @ by_definition(w).T
    for product in (int8.plain_product, int8.product):
        for laid_out in (w, w.in_slabs()):
            y = jax.jit(product, compiler_options=CPU_INFERENCE["one row"])(x, laid_out)
            assert (np.abs(y - expected) <= 3e-4 * np.abs(expected).max(axis=-1, keepdims=True)).all()


@pytest.mark.parametrize("tuning", CPU_INFERENCE)
def test_both_products_of_bytes_are_exact(tuning):
    """Also at the extremes, where instructions that add pairs in 16 bits would saturate."""
    x, w = (RNG.integers(-128, 128, (rows, 3075), np.int8) for rows in (16, 70))
    x[0], x[1], w[0], w[1] = 127, -128, 127, -128
    for product in [xla_bytes.plain_product] + [xla_bytes.vnni_product] * xla_bytes.HAS_VNNI:
        assert np.array_equal(jax.jit(product, compiler_options=CPU_INFERENCE[tuning])(x, w), np.int64(x) @ w.T)


def test_xla_hands_mixed_bytes_to_its_library_just_where_that_has_the_instructions():
    """If it widened them instead, the numbers would be right and the product many times slower."""
    x, w = np.zeros((8, 768), np.float32), np.zeros((256, 768), np.int8)
    product = jax.jit(int8._integer_product, compiler_options=CPU_INFERENCE["a few rows"])
    text = product.lower(x, w).compile().as_text()
    assert ("ynn" in text and "u8[17,768]" in text and "s32[256,768]" not in text) == xla_bytes.HAS_VNNI


@pytest.mark.parametrize("vnni", sorted({False, xla_bytes.HAS_VNNI}))
def test_the_integer_form_on_either_kind_of_processor_and_under_vmap(vnni, monkeypatch):
    monkeypatch.setattr(xla_bytes, "HAS_VNNI", vnni)
    x, w = TABLE[:6].reshape(2, 3, -1), int8.quantize_matrix(TABLE.T).values
    y, expected = jax.vmap(lambda x: int8._integer_product(x, w))(x), np.float64(x) @ w.T
    np.testing.assert_allclose(y, expected, atol=1e-4 * np.abs(expected).max())


def test_the_gradient_passes_through_the_digits():
    w, d_y = int8.quantize_matrix(TABLE.T), TABLE[:2, :101]
    d_x = jax.grad(lambda x: (int8.product(x, w) * d_y).sum())(TABLE[2:4])
    np.testing.assert_allclose(d_x, d_y @ by_definition(w), atol=1e-3)


@pytest.mark.parametrize("inputs", [192, 24, 7])
def test_one_row_times_a_float_matrix(inputs):
    x, w = TABLE[:1, None, :inputs], TABLE.T[:inputs]
    np.testing.assert_allclose(jax.jit(project)(x, w), np.float64(x) @ w, atol=1e-4)
    np.testing.assert_allclose(jax.jit(unembed)(x, w.T), np.float64(x) @ w, atol=1e-4)


def test_slabs_hold_the_same_rows():
    w, ids = int8.quantize_table(TABLE), np.array([[3, 100], [0, 3]])
    assert w.in_slabs().values.shape == (3, 101, 64) and np.array_equal(w.in_slabs().whole().values, w.values)
    np.testing.assert_allclose(jax.jit(embed)(w.in_slabs(), ids), by_definition(w)[ids], atol=1e-6)


def test_each_channel_is_within_half_of_its_own_step():
    w_IO = TABLE * np.float32(10.0 ** RNG.integers(-6, 6, 192))
    w_IO[:, 7] = 0
    error = np.abs(by_definition(int8.quantize_matrix(w_IO)).T - w_IO)
    assert (error <= np.abs(w_IO).max(axis=0) / 254 * 1.001).all()


def test_an_outlier_column_or_an_offset_costs_a_table_nothing():
    table = TABLE + 50
    table[:, 9] *= 1000
    table[:, 10] = 2
    error = np.abs(by_definition(int8.quantize_table(table)) - table)
    assert np.delete(error, 9, axis=1).max() < 0.02 and error[:, 9].max() < 20


@pytest.mark.parametrize("quantize", [int8.quantize_matrix, int8.quantize_table])
def test_zeros_stay_zeros(quantize):
    assert not by_definition(quantize(np.zeros((4, 4), np.float32))).any()

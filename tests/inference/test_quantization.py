"""Whole models in int8: their loss, and the memory that they take."""

import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest
from small_models import random_text, same_weights, small_model, stored_model, watch_temporaries

import gptjax
from gptjax.inference import LanguageModel
from gptjax.storage.models import export_model, open_model


def test_quantize_returns_a_new_model_of_int8_matrices():
    lm = small_model()
    quantized = lm.quantize()
    assert {x.dtype.name for x in jax.tree.leaves(lm.params)} == {"float32"} and not lm.quantization
    assert quantized.parameters == lm.parameters and quantized.quantize().quantization == "int8"
    floats = [x.shape for x in jax.tree.leaves(quantized.params) if x.dtype != np.int8 and x.ndim > 1]
    assert floats == [(80, 128)]  # The positions.


def test_the_loss_holds_with_a_tied_embedding_an_outlier_column_and_rows_of_zeros():
    plain = stored_model()

    def read(name, layer):
        weight = plain.read(name, layer)
        if name == "token_embedding":
            weight[:, 3] += 20
            weight[5] = 0
        elif name == "final_norm.scale":
            weight[3] = 0.01
        elif weight.ndim == 2:
            weight[0], weight[:, 1] = 0, 0
        return weight

    lm, text = LanguageModel(dataclasses.replace(plain, read=read)), random_text(500)
    exact, rounded = lm.score(text), lm.quantize().score(text)
    assert 0 < np.abs(exact - rounded).mean() < 0.03 and abs(exact.mean() - rounded.mean()) < 0.01


def test_an_int8_export_is_the_same_model(tmp_path):
    small_model(quantize="int8").export(tmp_path / "a")
    assert same_weights(open_model(tmp_path / "a"), stored_model().quantized("int8"))
    text = gptjax.load(tmp_path / "a").generate("ab", 20, seed=0)
    assert text == small_model(quantize="int8").generate("ab", 20, seed=0)


def test_weights_that_are_not_finite_are_refused():
    plain = stored_model()
    broken = dataclasses.replace(plain, read=lambda name, layer: plain.read(name, layer) * np.nan)
    with pytest.raises(gptjax.Error, match="NaN"):
        LanguageModel(broken.quantized("int8"))


@pytest.fixture(scope="module")
def wide_export(tmp_path_factory):
    """Of 4 layers, each with two matrices of 4 MiB in float32."""
    folder = tmp_path_factory.mktemp("wide")
    export_model(stored_model(num_layers=4, d_model=256, d_ff=4096).quantized("int8"), folder)
    return folder


def test_loading_an_int8_export_never_holds_a_float32_matrix(wide_export):
    stored = open_model(wide_export)
    stored.specs(0)
    tracemalloc.start()
    try:
        lm = LanguageModel(stored)
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak >= 2**20 and peak - after < 4 * 2**20
    assert sum(x.nbytes for x in jax.tree.leaves(lm.params)) < 0.27 * 4 * lm.parameters


@pytest.mark.parametrize("work", [lambda lm: lm.generate("ab", 2), lambda lm: lm.score("a" * 200)], ids=["one", "many"])
def test_running_never_holds_the_float32_weights(wide_export, monkeypatch, work):
    """Left to itself, XLA converts every matrix before it starts."""
    lm, sizes = gptjax.load(wide_export), watch_temporaries(monkeypatch)
    work(lm)
    assert max(sizes) < 2 * lm.parameters

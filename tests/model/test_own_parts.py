"""The convolution and the n-gram embeddings: against NumPy, across documents, and through the cache."""

import dataclasses

import jax
import numpy as np
import pytest
from extended import assert_close, small_trainer
from small_models import LLAMA, next_log_probs, random_text, stored_model

import gptjax
from gptjax.inference import LanguageModel
from gptjax.storage.models import export_model

PARTS = dataclasses.replace(LLAMA, d_model=32, convolution=3, ngram_length=4, ngram_rows=101)


@pytest.fixture(scope="module")
def lm():
    return LanguageModel(stored_model(PARTS))


def rows_of(tokens):
    """The hash of docs/formats.md, in Python's integers, for the n-grams that end with the last token."""
    recent = [token + 1 for token in reversed(tokens)] + [0] * 3
    value = recent[0]
    for before in recent[1:4]:
        value = ((value ^ value >> 15) * 2_654_435_761 + before * 40_503) % 2**32
        yield value % 101


@pytest.mark.one_version
def test_both_parts_follow_their_formulas():
    gptjax.register("mlp", "shown")(lambda layer, x_BTD: x_BTD)
    gptjax.register("block", "bare")(lambda layer, x_BTD: layer.mlp(x_BTD))
    lm = LanguageModel(stored_model(PARTS, num_layers=1, block="bare", mlp="shown", norm_scale=False))
    tokens, w = lm.tokenizer.encode(random_text(12)), jax.device_get(lm.params)

    x = np.array(
        [
            w["token_embedding"][t] + w["ngrams"]["table"][[*rows_of(tokens[: i + 1])]].sum(0)
            for i, t in enumerate(tokens)
        ]
    )
    taps = w["blocks"][0]["mlp"]["convolution"]
    x += np.stack([np.convolve(x[:, d], taps[::-1, d])[:12] for d in range(32)], axis=1)
    expected = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-5) @ w["head"].T
    assert_close(lm.logits([tokens])[0], expected)


def test_a_token_sees_neither_later_ones_nor_another_document(lm):
    tokens = np.array([lm.tokenizer.encode(random_text(12))] * 3)
    tokens[1, 9:] ^= 1
    tokens[2, :5] ^= 1
    segments = np.tile(np.arange(12) >= 5, (3, 1)).astype(np.int32)
    x = np.array(jax.jit(lm.model.forward)(lm.params, tokens, segments_BT=segments)[0])
    assert (np.abs(x[1] - x[0]).max(axis=1) > 1e-5).tolist() == [False] * 9 + [True] * 3
    assert (np.abs(x[2] - x[0]).max(axis=1) > 1e-5).tolist() == [True] * 5 + [False] * 7


@pytest.mark.one_version
@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_an_export_decodes_as_it_scores(tmp_path, quantize):
    lm = gptjax.load(export_model(stored_model(PARTS), tmp_path, quantize=quantize).path)
    prompts = [random_text(length, seed=length) for length in (1, 2, 40)]
    for prompt, text in zip(prompts, lm.generate(prompts, 12, temperature=0), strict=True):
        ids = lm.tokenizer.encode(prompt + text)
        chances = next_log_probs(lm, ids)[len(prompt) - 1 : -1]
        assert len(text) == 12
        assert_close(chances[np.arange(12), ids[-12:]], chances.max(axis=1), atol=0.05 if quantize else 1e-4)


@pytest.mark.one_version
@pytest.mark.parametrize("kind", ["hf", "gguf"])
@pytest.mark.parametrize(("key", "other"), [("convolution", {"ngram_length": 1}), ("ngram_length", {"convolution": 0})])
def test_other_libraries_are_refused_by_name(tmp_path, kind, key, other):
    with pytest.raises(gptjax.Error, match=f"model.{key}"):
        export_model(stored_model(PARTS, **other), tmp_path / "out.gguf", format=kind)


@pytest.mark.one_version
def test_the_table_has_a_decay_of_its_own():
    trainer = small_trainer(model__ngram_length=2, model__ngram_rows=64, optimizer__ngram_decay=3.0)
    params = jax.tree.map(lambda spec: np.ones(spec.shape, np.float32), trainer.specs)
    still = jax.tree.map(np.zeros_like, params)
    direction, _ = jax.jit(trainer.optimizer.update)(still, trainer.optimizer.init(params), params)
    assert_close((direction["ngrams"]["table"].mean(), direction["head"].mean()), (3.0, 0.1))

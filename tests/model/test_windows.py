"""Sliding windows, in training, scoring, decoding and the counts of work."""

import jax
import numpy as np
import pytest
from extended import assert_close, one_step, small_trainer
from small_models import CLASSIC, LLAMA, next_log_probs, random_text, stored_model

import gptjax
from gptjax.inference import LanguageModel, scoring
from gptjax.ops.attention import blocked_attention
from gptjax.ops.cache import Cache, attend_to_all, attend_to_used
from gptjax.ops.mask import Mask


@pytest.fixture(scope="module")
def lm():
    return LanguageModel(stored_model(LLAMA, d_model=32, num_layers=3, sliding_window=5, window_pattern="SL"))


def test_each_layer_sees_what_its_letter_says(lm):
    maps_LTS = lm.activations([list(range(12))])["attention_LBHTS"][:, 0].min(axis=1) > 0
    behind = np.arange(12)[:, None] - np.arange(12)
    np.testing.assert_array_equal(maps_LTS, [(behind >= 0) & (behind < window) for window in (5, 12, 5)])


@pytest.mark.one_version
def test_decoding_and_scoring_have_the_same_windows(lm, monkeypatch):
    text = random_text(40)
    text += lm.generate(text, 30, temperature=0)
    ids = lm.tokenizer.encode(text)
    expected = np.asarray(jax.nn.log_softmax(lm.apply(lm.params, [ids])))[0]
    assert expected[39:-1].argmax(axis=-1).tolist() == ids[40:]
    assert_close(next_log_probs(lm, ids), expected, atol=1e-4)
    assert_close(lm.score([text, text[:9]])[0], expected[np.arange(69), ids[1:]], atol=1e-4)
    monkeypatch.setattr(scoring, "WIDEST_PACKED", 16)  # Through the cache.
    assert_close(lm.score(text[:60]), expected[np.arange(59), ids[1:60]], atol=1e-4)


@pytest.mark.one_version
def test_a_scan_over_periods_takes_the_unrolled_step():
    """Two periods, and a layer left over."""
    shape = {"model__num_layers": 5, "model__sliding_window": 3, "model__window_pattern": "LS"}
    scanned, unrolled = (small_trainer(**shape, model__dropout=0.1, train__scan_layers=s) for s in (True, False))
    assert_close(one_step(scanned)[2], one_step(unrolled)[2])
    assert scanned.lower().as_text().count("dot_general") < 0.7 * unrolled.lower().as_text().count("dot_general")


@pytest.mark.one_version
def test_an_extensions_attention_is_told_the_window():
    @gptjax.register("attention", "by_hand")
    def by_hand(layer, q, k, v, distance_BTS, visible_BTS):
        return jax.nn.dot_product_attention(q, k, v, mask=(visible_BTS & (distance_BTS >= 0))[:, None])

    shape = {"d_model": 32, "sliding_window": 3}
    ours, theirs = (LanguageModel(stored_model(CLASSIC, attention=name, **shape)) for name in ("causal", "by_hand"))
    assert_close(theirs.logits([list(range(12))]), ours.logits([list(range(12))]))
    assert theirs.generate("a cat", 9, seed=0) == ours.generate("a cat", 9, seed=0)


def test_the_kernels_never_read_what_a_window_hides():
    """Were such keys only masked, their NaNs would spread through the products."""
    q, k, v = np.float32(np.random.default_rng(0).normal(size=(3, 1, 512, 2, 8)))
    v[:, :128], mask = np.nan, Mask(window=100)
    assert np.isfinite(jax.jit(blocked_attention)(q, k, v, mask)[:, 256:]).all()
    for form in (attend_to_used, attend_to_all):
        assert np.isfinite(
            jax.jit(form)(q[:, :1], Cache(k.swapaxes(1, 2), v.swapaxes(1, 2)), np.array([[300]]), mask)
        ).all()


def test_plan_counts_the_keys_in_the_window():
    def flops(**overrides):
        return gptjax.plan(gptjax.load_config("gpt2:full", overrides), "h100").flops_per_token

    windowed = flops(**{"model.sliding_window": 256, "model.window_pattern": "SSSL"})
    assert flops() - windowed == 9 * 12 * 768 * (1024 - 256)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("tiny", {"model.sliding_window": 0}, "1 or more"),
        ("tiny", {"model.window_pattern": "SL"}, "needs a model.sliding_window"),
        ("tiny", {"model.window_pattern": "SX", "model.sliding_window": 4}, "must be S and L"),
        ("toy", {"model.sliding_window": 4}, "no windows"),
    ],
)
def test_a_window_that_would_be_ignored_is_refused(name, overrides, message):
    with pytest.raises(gptjax.Error, match=message):
        gptjax.load_config(name, overrides)


@pytest.mark.parametrize("config, changes", [(CLASSIC, {}), (LLAMA, {"mlp": "relu2"}), (LLAMA, {"mlp_bias": True})])
def test_transformers_gets_no_model_without_its_window(tmp_path, config, changes):
    lm = LanguageModel(stored_model(config, d_model=32, sliding_window=5, **changes))
    with pytest.raises(gptjax.Error, match=r"model.sliding_window=5"):
        lm.export(tmp_path / "out", format="hf")

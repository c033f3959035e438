import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gptjax.config import ModelConfig
from gptjax.model import GPT, Execution
from gptjax.model.gpt import rotate
from gptjax.model.part import dropout

CLASSIC = ModelConfig(num_layers=2, d_model=16, num_heads=4, context_length=12, vocab_size=11, init_std=0.3)
MODERN = dataclasses.replace(CLASSIC, norm="rmsnorm", positions="rope", mlp="swiglu", num_kv_heads=2, qk_norm=True)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 12))


def logits_of(model):
    params = jax.jit(model.initial_params)(jax.random.key(0))

    def logits(tokens, **options):
        x, head, _ = model.forward(params, tokens, **options)
        return head.logits(x)

    return jax.jit(logits)


@pytest.mark.optimized
@pytest.mark.parametrize("config", [CLASSIC, MODERN])
def test_a_later_token_never_changes_an_earlier_logit(config):
    run = logits_of(GPT(config, Execution(attention_block=5)))
    before = np.asarray(run(TOKENS))
    for position in range(12):
        changed = TOKENS.copy()
        changed[:, position] = (changed[:, position] + 1) % 11
        after = np.asarray(run(changed))
        np.testing.assert_array_equal(after[:, :position], before[:, :position])
        assert (np.abs(after - before)[:, position:].max(axis=-1) > 0).all()


def test_a_document_does_not_see_the_one_before_it():
    run, segments = logits_of(GPT(MODERN)), np.tile(np.arange(12) // 5, (2, 1))
    np.testing.assert_allclose(run(TOKENS, segments_BT=segments)[:, 5:10], run(TOKENS[:, 5:10]), atol=1e-5)


def test_dropout_keeps_the_mean_and_drops_its_share():
    dropped = np.asarray(dropout(jnp.ones((4, 100, 100)), 0.25, jax.random.split(jax.random.key(0), 4)))
    assert set(np.unique(dropped)) == {0, np.float32(4 / 3)}
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert (dropped[0] != dropped[1]).any()


def test_initial_weights_follow_gpt2():
    config = ModelConfig(num_layers=8, d_model=64, vocab_size=500)
    params = jax.jit(GPT(config).initial_params)(jax.random.key(0))
    mlp = params["blocks"]["mlp"]
    assert np.std(params["token_embedding"]) == pytest.approx(0.02, rel=0.03)
    assert np.std(mlp["up"]["kernel"]) == pytest.approx(0.02, rel=0.03)
    assert np.std(mlp["down"]["kernel"]) == pytest.approx(0.02 / np.sqrt(2 * 8), rel=0.03)
    assert not np.allclose(mlp["up"]["kernel"][0], mlp["up"]["kernel"][1])
    assert not mlp["up"]["bias"].any()


def test_rotary_positions_multiply_each_pair_of_channels_by_a_phase():
    x = np.random.default_rng(0).normal(size=(1, 5, 2, 8)).astype(np.float32)
    positions = np.array([[0, 1, 2, 7, 30]])
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[..., None, None] / 100 ** (np.arange(4) / 4))
    np.testing.assert_allclose(rotate(x, positions, 100.0), np.concatenate([turned.real, turned.imag], -1), atol=1e-5)

"""LoRA's step, against the ordinary step of the merged model and the chain rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from extended import assert_close, one_step, small_batch, small_trainer

import gptjax
from gptjax.model.weights import by_name, nested

pytestmark = pytest.mark.one_version
PLAIN_DESCENT = {"optimizer__name": "descent", "optimizer__clip_norm": 0, "optimizer__learning_rate": 1.0}
PLAIN_DESCENT |= {"optimizer__schedule": "constant"}


@pytest.fixture(scope="module", autouse=True)
def parts():
    gptjax.register("optimizer", "descent")(lambda *_: optax.identity())

    @gptjax.register("mlp", "two_experts")
    def two_experts(layer, x_BTD):
        up = layer.weight("up", (2, layer.config.d_model, 8), "matrix", axes=(None, "embed", "mlp"))
        return layer.linear("down", jnp.tanh(jnp.einsum("btd,ndf->btnf", x_BTD, up)).prod(axis=2), 16, ("mlp", "embed"))


def gradient(trainer, params):
    state, metrics = trainer.step(trainer.initial_state(jax.tree.map(jnp.array, params)), trainer.put(small_batch()))
    return by_name(jax.tree.map(np.subtract, params, jax.device_get(state.params))), float(metrics["loss"])


@pytest.mark.parametrize(
    "how",
    [
        {"train__microbatch_size": 2, "train__remat": "full", "model__mlp": "two_experts"},
        {"train__trainable": ["blocks.mlp.*", "head"], "model__positions": "rope"},
    ],
)
def test_the_factors_get_the_merged_matrixs_gradient_by_the_chain_rule(how):
    lora = small_trainer(train__lora_rank=3, train__lora_alpha=6, **PLAIN_DESCENT, **how)
    random = np.random.default_rng(0)
    named = {name: np.float32(random.normal(0, 0.2, spec.shape)) for name, spec in by_name(lora.specs).items()}
    matrices = [name[5:-2] for name in named if name.endswith(".a")]
    merged = {name: w for name, w in named.items() if not name.startswith("lora.")}
    merged |= {name: named[name] + 2 * named[f"lora.{name}.a"] @ named[f"lora.{name}.b"] for name in matrices}

    found, loss = gradient(lora, nested(named))
    whole, merged_loss = gradient(small_trainer(**PLAIN_DESCENT, **how), nested(merged))
    expected = {name: np.zeros_like(w) for name, w in named.items()}
    for name in matrices:
        expected[f"lora.{name}.a"] = 2 * whole[name] @ named[f"lora.{name}.b"].swapaxes(-1, -2)
        expected[f"lora.{name}.b"] = 2 * named[f"lora.{name}.a"].swapaxes(-1, -2) @ whole[name]
    if "train__trainable" in how:  # What is named and is no matrix trains in full.
        assert matrices == ["blocks.mlp.down.kernel", "blocks.mlp.up.kernel"]
        expected |= {name: whole[name] for name in ("head", "blocks.mlp.up.bias", "blocks.mlp.down.bias")}
    else:
        assert len(matrices) == 6 and named["lora.blocks.mlp.up.a"].shape == (3, 2, 16, 3)
    assert loss == pytest.approx(merged_loss, rel=1e-5)
    assert_close(found, expected)


def test_it_starts_as_its_base_and_only_the_factors_have_optimizer_state():
    trainer = small_trainer(train__lora_rank=2)
    before, after, found = one_step(trainer)
    assert found["loss"] == pytest.approx(one_step(small_trainer())[2]["loss"], rel=1e-6)
    assert np.abs(before["lora"]["blocks"]["mlp"]["down"]["kernel"]["a"]).max() == pytest.approx(64**-0.5, rel=0.05)
    assert all(w.any() for w in jax.tree.leaves(after["lora"]))

    size = 3 * 2 * (4 * (16 + 16) + 2 * (16 + 64))  # Layers x rank x each matrix's two sides.
    assert sum(x.size for x in jax.tree.leaves(trainer.abstract_state.optimizer) if x.ndim) == 2 * size
    plan = gptjax.plan(trainer.config, "h100")
    assert (plan.lora_parameters, plan.trainable_parameters, plan.objective_parameters) == (size, size, 0)
    assert plan.memory["optimizer"] == 8 * size and plan.parameters == small_trainer().parameters


@pytest.mark.slow
@pytest.mark.optimized
def test_the_compiler_makes_no_gradient_for_a_frozen_matrix():
    shape = {"model__d_model": 512, "model__vocab_size": 2048, "model__context_length": 128, "model__num_layers": 8}
    trainer = small_trainer(train__lora_rank=4, train__attention_kernel="plain", **shape)
    assert trainer.step.cost_analysis()["flops"] == pytest.approx(trainer.flops_per_token * 4 * 128, rel=0.05)
    assert trainer.flops_per_token < 0.7 * small_trainer(**shape).flops_per_token


def test_patterns_that_name_no_matrix_are_refused():
    with pytest.raises(gptjax.Error, match="names no matrix"):
        small_trainer(train__lora_rank=2, train__trainable=["head"])

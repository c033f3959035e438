"""A loaded model as a function. test_pretrained.py holds GPT-2 to transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extended import assert_close, small_trainer
from small_models import CLASSIC, LLAMA, small_model, stored_model

import gptjax
from gptjax.inference import LanguageModel

TOKENS = np.random.default_rng(0).integers(29, size=(2, 7))


@pytest.mark.parametrize("config", [CLASSIC, LLAMA])
def test_apply_takes_every_transformation(config):
    lm = small_model(config)
    assert_close(lm.apply(lm.params, TOKENS), lm.logits(TOKENS), atol=1e-4)
    by_row = jax.jit(jax.vmap(lambda tokens: lm.apply(lm.params, tokens[None])[0]))(TOKENS)
    assert_close(by_row, lm.logits(TOKENS), atol=1e-4)

    def chance(params):
        return jax.nn.log_softmax(lm.apply(params, TOKENS))[:, -1, 3].sum()

    random = np.random.default_rng(1)
    towards = jax.tree.map(lambda w: np.float32(random.normal(size=w.shape)) / 100, lm.params)
    ahead, behind = (chance(jax.tree.map(lambda w, d, h=h: w + h * d, lm.params, towards)) for h in (0.05, -0.05))
    slope = float(jax.jvp(chance, [lm.params], [towards])[1])
    assert slope == pytest.approx(float(ahead - behind) / 0.1, rel=0.01)
    assert sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(chance)(lm.params), towards))) == pytest.approx(
        slope, rel=1e-3
    )


@pytest.mark.one_version
@pytest.mark.parametrize(("quantize", "dtype", "error"), [("int8", "float32", 1e-3), (None, "bfloat16", 0.1)])
def test_rounded_models_are_functions_too(quantize, dtype, error):
    lm = LanguageModel(stored_model(CLASSIC).quantized(quantize), dtype)
    found, seen = lm.with_params(lm.params).apply(lm.params, TOKENS), lm.activations(TOKENS)
    assert found.dtype == seen["residual_LBTD"].dtype == seen["attention_LBHTS"].dtype == np.float32
    assert_close(found, lm.logits(TOKENS), atol=error)
    assert_close(lm.read_out(seen["residual_LBTD"][-1]), found, atol=error)


@pytest.mark.one_version
def test_activations_are_the_stream_and_the_maps():
    lm = small_model(LLAMA)
    seen, block = lm.activations(TOKENS), jax.device_get(lm.params["blocks"][1])
    assert (seen["residual_LBTD"].shape, seen["attention_LBHTS"].shape) == ((3, 2, 7, 128), (2, 2, 4, 7, 7))
    assert_close(seen["residual_LBTD"][0], lm.params["token_embedding"][TOKENS])
    assert_close(lm.read_out(seen["residual_LBTD"])[-1], lm.logits(TOKENS), atol=1e-4)

    def normed(x, name):
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 1e-5) * block[name]["scale"]

    x, attention, mlp = seen["residual_LBTD"][1], block["attention"], block["mlp"]
    v = (normed(x, "attention_norm") @ attention["value"]["kernel"]).reshape(2, 7, 2, 32).repeat(2, axis=2)
    x = x + np.einsum("bhts,bshe->bthe", seen["attention_LBHTS"][1], v).reshape(2, 7, -1) @ attention["out"]["kernel"]
    gate, up = (normed(x, "mlp_norm") @ mlp[name]["kernel"] for name in ("gate", "up"))
    assert_close(seen["residual_LBTD"][2], x + (gate / (1 + np.exp(-gate)) * up) @ mlp["down"]["kernel"], atol=1e-4)


def test_an_attention_that_makes_its_own_maps_shows_none():
    gptjax.register("attention", "own")(lambda layer, q, k, v, *_: v)
    assert LanguageModel(stored_model(CLASSIC, attention="own")).activations(TOKENS)["attention_LBHTS"] is None


@pytest.mark.one_version
def test_with_params_makes_a_whole_new_model_and_leaves_the_old(tmp_path):
    lm = small_model(LLAMA)
    before, params = lm.logits(TOKENS), jax.tree.map(np.array, lm.params)
    params["head"] *= 2
    doubled = lm.with_params(params)
    params["head"] *= 0
    assert_close(gptjax.load(doubled.export(tmp_path / "out").path).logits(TOKENS), 2 * before)
    np.testing.assert_array_equal(lm.logits(TOKENS), before)


@pytest.mark.one_version
def test_a_trainers_stacked_weights_will_do():
    trainer = small_trainer(model__vocab_size=29)
    lm, params = LanguageModel(stored_model(trainer.config.model)), trainer.initial_state().params
    x, head, _ = jax.jit(trainer.model.forward)(params, TOKENS)
    assert_close(lm.with_params(params).logits(TOKENS), head.logits(x))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda lm: lm.with_params(lm.params | {"head": jnp.zeros((29, 4))}), r"head is of shape \(29, 4\)"),
        (lambda lm: lm.with_params(lm.params | {"blocks": lm.params["blocks"][:1]}), r"blocks.1.\S+ is absent"),
        (lambda lm: lm.apply(lm.params | {"haed": 0}, TOKENS), "haed is of shape"),
        (lambda lm: lm.apply(TOKENS, lm.params), "like the model's `params`"),
        (lambda lm: lm.apply(lm.params, [[29]]), "within 0 to 28"),
        (lambda lm: jax.jit(lm.apply)(lm.params, np.zeros((1, 81), int)), "exceed the context"),
        (lambda lm: lm.activations([1, 2]), "rows of equal length"),
        (lambda lm: lm.read_out(np.zeros((4, 64))), "128 wide"),
    ],
)
def test_what_does_not_fit_is_refused(use, message):
    with pytest.raises(gptjax.Error, match=message):
        use(small_model(LLAMA))

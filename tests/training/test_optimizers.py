"""Muon, muP and zero initialisation, against their formulas."""

import jax
import numpy as np
import pytest
from runs import metrics

import gptjax


def trainer_for(**overrides):
    shape = {"model.d_model": 16, "model.num_heads": 2, "model.context_length": 8, "model.vocab_size": 11}
    settings = {key.replace("__", "."): value for key, value in overrides.items()}
    config = gptjax.load_config("shakespeare", shape | {"model.num_layers": 3, "train.batch_size": 2} | settings)
    return gptjax.Trainer(config)


def random_like(specs, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda spec: rng.normal(size=spec.shape).astype(np.float32), specs)


def newton_schulz(matrix):
    """The iteration acts on each singular value alone."""
    u, s, vt = np.linalg.svd(np.float64(matrix), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


@pytest.mark.optimized
def test_muon_orthogonalizes_each_layer_alone_and_leaves_the_rest_to_adamw():
    trainer = trainer_for(optimizer__name="muon", optimizer__muon_momentum=0.8, optimizer__beta2=0.95)
    params, first, second = (random_like(trainer.specs, seed) for seed in range(3))
    update = jax.jit(trainer.optimizer.update)
    found, _ = update(second, update(first, trainer.optimizer.init(params), params)[1], params)

    def check(path, found, weight, g1, g2):
        if path[-1].key == "kernel":
            nesterov = g2 + 0.8 * (g2 + 0.8 * g1)
            expected = 0.2 * max(weight.shape[1:]) ** 0.5 * np.stack([newton_schulz(layer) for layer in nesterov])
        else:
            mean, square = (0.9 * g1 + g2) / 1.9, (0.95 * g1**2 + g2**2) / 1.95
            expected = mean / np.sqrt(square)
        decay = 0 if path[-1].key in ("bias", "scale", "head_bias") else 0.1
        np.testing.assert_allclose(found, expected + decay * weight, atol=2e-4, err_msg=str(path))

    jax.tree.map_with_path(check, found, params, first, second)


@pytest.mark.one_version
@pytest.mark.parametrize(("name", "factor"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_mup_shrinks_the_updates_of_matrices_alone(name, factor):
    def direction(base):
        trainer = trainer_for(optimizer__name=name, optimizer__weight_decay=0.0, model__mup_base_width=base)
        gradient = random_like(trainer.specs, 0)
        return jax.jit(trainer.optimizer.update)(gradient, trainer.optimizer.init(gradient), gradient)[0]

    def check(path, found, standard):
        np.testing.assert_allclose(found, standard * (factor if path[-1].key == "kernel" else 1), atol=1e-6)

    jax.tree.map_with_path(check, direction(4), direction(None))


@pytest.mark.one_version
def test_zero_init_starts_the_head_and_the_writes_to_the_stream_at_zero():
    params = trainer_for(model__zero_init=True).initial_state().params
    zero = {
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, weight in jax.tree.leaves_with_path(params)
        if not np.any(weight) and "bias" not in path[-1].key
    }
    assert zero == {"head", "blocks/attention/out/kernel", "blocks/mlp/down/kernel"}


@pytest.mark.one_version
def test_a_paused_muon_run_equals_an_unbroken_one(train, unbroken, tmp_path):
    train(tmp_path / "whole", optimizer__name="muon")
    train(tmp_path / "paused", optimizer__name="muon", train__stop_after=7)
    train(tmp_path / "paused", optimizer__name="muon")
    assert metrics(tmp_path / "paused") == metrics(tmp_path / "whole") != metrics(unbroken)

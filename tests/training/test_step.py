import jax
import numpy as np
import pytest

import gptjax
from gptjax.config import OptimizerConfig
from gptjax.training.optimizers import learning_rate
from gptjax.training.step import metrics_and_gradient


def trainer_for(**overrides):
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=16, num_heads=2, context_length=8, vocab_size=11, dropout=0.1)
    config.optimizer.update(warmup_steps=0, learning_rate=0.1, weight_decay=0.5)
    config.train.batch_size = 4
    for key, value in overrides.items():
        section, name = key.split("__")
        config[section][name] = value
    return gptjax.Trainer(config)


def batch_with(weights):
    tokens = np.random.default_rng(0).integers(11, size=(4, 9), dtype=np.int32)
    return gptjax.Batch(tokens[:, :-1], tokens[:, 1:], np.broadcast_to(np.float32(weights), (4, 8)).copy(), None)


def copied(tree):
    return jax.tree.map(np.array, tree)


UNEQUAL = batch_with(np.arange(8) < np.array([[8], [1], [0], [3]]))


@pytest.fixture(scope="module")
def plain():
    return trainer_for(train__attention_kernel="plain")


def gradient(trainer, params):
    run = jax.jit(metrics_and_gradient, static_argnums=(0, 1, 2))
    return run(trainer.config, trainer.model, trainer.passes, params, UNEQUAL, jax.random.key(1))


@pytest.mark.parametrize(
    "overrides",
    [
        {"train__microbatch_size": 1, "train__remat": "full"},
        {"train__microbatch_size": 3, "train__remat": "matmuls", "train__scan_layers": False},
    ],
)
def test_microbatches_remat_and_scan_give_the_whole_batchs_gradient(plain, overrides):
    params = plain.initial_state().params
    found, expected = gradient(trainer_for(**overrides), params), gradient(plain, params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def test_a_batch_with_every_target_masked_changes_nothing(plain):
    state, _ = plain.step(plain.initial_state(), plain.put(UNEQUAL))  # So that there is momentum.
    before = copied(state)
    state, metrics = plain.step(state, plain.put(batch_with(0)))
    assert (metrics["loss"], state.step) == (0, 2)
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.optimizer), (before.params, before.optimizer))


def test_only_matrices_and_embeddings_decay(plain):
    ones = jax.tree.map(lambda spec: np.ones(spec.shape, np.float32), plain.specs)
    direction, _ = jax.jit(plain.optimizer.update)(jax.tree.map(np.zeros_like, ones), plain.optimizer.init(ones), ones)
    for path, value in jax.tree.leaves_with_path(direction):
        assert set(np.unique(value)) == {0 if path[-1].key in ("bias", "scale") else 0.5}, path
    assert direction["blocks"]["mlp_norm"]["scale"].ndim == 2


@pytest.mark.one_version
def test_the_optimizer_gets_the_clipped_gradient():
    trainer = trainer_for(optimizer__clip_norm=0.01)
    state, metrics = trainer.step(trainer.initial_state(), trainer.put(UNEQUAL))
    mean = np.concatenate([np.ravel(part) for part in jax.tree.leaves(state.optimizer["adam"].mu)])
    assert metrics["grad_norm"] > 0.1
    assert np.linalg.norm(mean) == pytest.approx((1 - 0.9) * 0.01, rel=1e-4)


@pytest.mark.one_version
def test_dropout_differs_from_step_to_step():
    trainer = trainer_for(optimizer__learning_rate=0.0)
    state, losses = trainer.initial_state(), set()
    for _ in range(3):
        state, metrics = trainer.step(state, trainer.put(UNEQUAL))
        losses.add(float(metrics["loss"]))
    assert len(losses) == 3


def operations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    yield from operations(inner)


def test_remat_of_all_but_matmuls_takes_attentions_values_once():
    """Each layer has two products of heads forward and four backward, and may score the keys a second time."""
    trainer = trainer_for(train__remat="matmuls", train__scan_layers=False)
    assert trainer.lower().as_text().count("batching_dims = [0, 1] x [0, 1]") == 2 * (2 + 4 + 1)


def test_bfloat16_keeps_softmax_norms_loss_and_state_in_float32(plain):
    trainer = trainer_for(train__dtype="bfloat16")
    state = trainer.initial_state()
    traced = jax.make_jaxpr(metrics_and_gradient, (0, 1, 2))(
        trainer.config, trainer.model, 1, state.params, UNEQUAL, jax.random.key(0)
    )
    types = {}
    for equation in operations(traced.jaxpr):
        types.setdefault(equation.primitive.name, set()).update(str(v.aval.dtype) for v in equation.invars)
    assert types["dot_general"] == {"bfloat16"}
    assert types["exp"] == types["rsqrt"] == types["log"] == {"float32"}

    state, metrics = trainer.step(state, trainer.put(UNEQUAL))
    assert {str(x.dtype) for x in jax.tree.leaves((state.params, state.optimizer, metrics))} == {"float32", "int32"}
    exact = plain.step(plain.initial_state(), plain.put(UNEQUAL))[1]
    assert metrics["loss"] == pytest.approx(float(exact["loss"]), rel=1e-2)


@pytest.mark.parametrize(("precision", "exact"), [("full", True), ("fast", False)])
def test_float32_asks_for_true_float32_in_every_product(precision, exact):
    trainer = trainer_for(train__precision=precision, optimizer__name="muon")
    products = [line for line in trainer.lower().as_text().splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {exact}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.2, 5: 1.0, 10: 2.0, 35: 0.2 + 1.8 * 0.853553, 60: 1.1, 110: 0.2}),
        ("linear", {1: 0.2, 10: 2.0, 35: 1.55, 110: 0.2}),
        ("wsd", {1: 0.2, 10: 2.0, 70: 2.0, 80: 1.55, 110: 0.2}),
        ("constant", {1: 0.2, 10: 2.0, 110: 2.0}),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(learning_rate=2.0, warmup_steps=10, final_fraction=0.1, schedule=schedule)
    np.testing.assert_allclose(learning_rate(config, 110, np.array(list(rates))), list(rates.values()), rtol=1e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
def test_a_compiled_schedule_never_goes_below_zero(schedule):
    config = OptimizerConfig(learning_rate=2.0, warmup_steps=0, final_fraction=0.0, schedule=schedule)
    lengths = np.arange(3380, 3400)
    last = jax.jit(lambda ends: [learning_rate(config, int(n), end) for n, end in zip(lengths, ends, strict=True)])
    assert all(0 <= rate < 1e-6 for rate in last(list(lengths)))

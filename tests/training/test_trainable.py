"""Training a part of a model."""

import jax
import numpy as np
import pytest
from extended import assert_close, one_step, small_batch, small_trainer
from runs import metrics

import gptjax
from gptjax.model.weights import by_name

PATTERNS = ["blocks.mlp.*", "final_norm.scale"]
TRAINED = {f"blocks.mlp.{a}.{b}" for a in ("up", "down") for b in ("kernel", "bias")} | {"final_norm.scale"}


@pytest.mark.one_version
@pytest.mark.parametrize("how", [{}, {"optimizer__name": "muon", "train__microbatch_size": 2, "train__remat": "full"}])
def test_the_named_weights_take_their_usual_step_and_the_others_none(how):
    how = how | {"optimizer__clip_norm": 0, "optimizer__epsilon": 1e-3}
    part = small_trainer(train__trainable=PATTERNS, **how)
    (before, after), usual = map(by_name, one_step(part)[:2]), by_name(one_step(small_trainer(**how))[1])
    assert {name for name in before if before[name].tobytes() != after[name].tobytes()} == TRAINED
    assert_close({name: after[name] for name in TRAINED}, {name: usual[name] for name in TRAINED})

    state, size = part.abstract_state.optimizer, sum(before[name].size for name in TRAINED)
    moments = 2 * size - ("optimizer__name" in how) * 3 * 2 * 16 * 64
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim) == moments
    plan = gptjax.plan(part.config, "h100")
    assert (plan.trainable_parameters, plan.memory["optimizer"]) == (size, 4 * moments)
    assert f"train.trainable names {size:,}" in str(plan)


@pytest.mark.one_version
def test_the_gradients_norm_is_that_of_what_trains():
    trainer, batch = small_trainer(train__trainable=["head"]), small_batch()
    before, _, found = one_step(trainer)
    x, head, _ = jax.jit(trainer.model.forward)(before, batch.inputs_BT)
    errors = (jax.nn.softmax(head.logits(x)) - np.eye(11)[batch.targets_BT]) * batch.weights_BT[..., None] / 12
    assert found["grad_norm"] == pytest.approx(np.linalg.norm(np.einsum("btv,btd->vd", errors, x)), rel=1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize("patterns", [["head"], ["token_embedding"], ["position_embedding", "blocks.mlp.*"]])
def test_frozen_weights_cost_the_compiler_no_gradient_as_planned(patterns):
    shape = {"model__d_model": 512, "model__vocab_size": 2048, "model__context_length": 128}
    trainer = small_trainer(train__trainable=patterns, train__attention_kernel="plain", **shape)
    assert trainer.step.cost_analysis()["flops"] == pytest.approx(trainer.flops_per_token * 4 * 128, rel=0.05)
    assert trainer.flops_per_token < 0.9 * small_trainer(**shape).flops_per_token


def test_a_pattern_that_matches_nothing_is_refused_with_the_names():
    with pytest.raises(gptjax.Error, match=r"'mlp.\*', which matches no weight.*blocks.mlp.up.kernel"):
        small_trainer(train__trainable=["head", "mlp.*"])


@pytest.mark.one_version
def test_a_partial_tuning_resumes_and_keeps_the_rest_bit_for_bit(train, unbroken, tmp_path):
    tuning = {"train__init_from": unbroken, "train__trainable": "blocks.mlp.*", "train__steps": 6}
    train(tmp_path / "whole", **tuning)
    train(tmp_path / "paused", train__stop_after=3, **tuning)
    with pytest.raises(gptjax.Error, match=r"another run: train.trainable"):
        train(tmp_path / "paused", **tuning | {"train__trainable": "head"})
    train(tmp_path / "paused", **tuning)
    assert metrics(tmp_path / "paused") == metrics(tmp_path / "whole")
    base, tuned = (gptjax.load(path).params for path in (unbroken, tmp_path / "paused"))
    for path, same in jax.tree.leaves_with_path(jax.tree.map(np.array_equal, base, tuned)):
        assert same == ("'mlp'" not in jax.tree_util.keystr(path))

"""`train.diagnostics_every`: each figure against a plain computation, and a run that it leaves as it is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extended import small_batch, small_trainer
from runs import charted, metrics

import gptjax
from gptjax.ops.attention import largest_logit
from gptjax.ops.mask import Mask
from gptjax.run.diagnostics import Diagnostics, layer_figures
from gptjax.run.task import Step


def plain_logit(q_BTHE, k_BSKE, segments_BT, window):
    """By row."""
    k_BSHE = np.repeat(k_BSKE, q_BTHE.shape[2] // k_BSKE.shape[2], axis=2)
    scores_BHTS = np.einsum("bthe,bshe->bhts", q_BTHE, k_BSHE) / np.sqrt(q_BTHE.shape[-1])
    back_TS = np.subtract.outer(*[np.arange(q_BTHE.shape[1])] * 2)
    seen_BTS = (back_TS >= 0) & (back_TS < window) & (segments_BT[:, :, None] == segments_BT[:, None])
    return np.where((seen_BTS & (segments_BT[:, :, None] >= 0))[:, None], scores_BHTS, -np.inf).max(axis=(1, 2, 3))


def by_layer(tree):
    return np.linalg.norm(np.concatenate([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(tree)], 1), axis=1)


def diagnosed(trainer, batch):
    """The figures of step 1, the weights before and after it, and its metrics."""
    task, state, batch = Diagnostics(trainer, range(1, 2)), trainer.initial_state(), trainer.put(batch)
    before = jax.tree.map(np.array, state.params)
    task.before(1, state, batch)
    state, found = trainer.step(state, batch)
    task.after(step := Step(1, {name: value.tolist() for name, value in found.items()}, None))
    return step.metrics["layers"], before, jax.device_get(state.params), step.metrics


@pytest.mark.one_version
@pytest.mark.parametrize("window", [None, 3, 130])
def test_the_largest_logit_is_of_visible_keys_only(window):
    rng = np.random.default_rng(0)
    q, k = (rng.normal(size=(24, 300, heads, 4)).astype(np.float32) for heads in (2, 1))  # In overlapping squares.
    q[0], k[0] = abs(q[0]), -abs(k[0])
    segments = np.sort(rng.integers(3, size=(24, 300), dtype=np.int32))
    segments[segments == 2] = -1
    segments[12:] = 0
    found = jax.jit(largest_logit)(q, k, Mask(segments, window))
    np.testing.assert_allclose(found, plain_logit(q, k, segments, window or 300), atol=1e-5)


def test_the_largest_logit_needs_no_whole_square():
    q = jax.ShapeDtypeStruct((1, 16_384, 2, 64), jnp.float32)
    used = jax.jit(largest_logit).lower(q, q, Mask()).compile().memory_analysis()
    assert used.temp_size_in_bytes < 4 * used.argument_size_in_bytes  # All the scores would take 128 times.


@pytest.mark.one_version
def test_each_figure_is_what_a_plain_computation_gives():
    """Under scan, remat, microbatches, Muon, windows, grouped heads, documents, padding and frozen weights at once."""
    seen = {}

    @gptjax.register("attention", "watched")
    def watched(layer, q, k, v, *_):
        seen.setdefault("qk", []).append((2 * q, k))
        return layer.attend(2 * q, k, v)

    settings = {"model__attention": "watched", "model__num_kv_heads": 1, "model__sliding_window": 3}
    settings |= {"model__window_pattern": "SL", "optimizer__name": "muon", "train__trainable": ["blocks.attention.*"]}
    fast = {"train__remat": "full", "train__scan_layers": True, "train__microbatch_size": 2}
    trainer = small_trainer(segmented=True, train__diagnostics_every=1, **settings, **fast)
    segments = np.int32([[0] * 8, [0, 0, 0, 1, 1, 1, 1, 1], [0] * 5 + [-1] * 3, [0, 1, 1, 1, 2, 2, -1, -1]])
    batch = small_batch()._replace(segments_BT=segments)
    layers, before, after, _ = diagnosed(trainer, batch)

    model = gptjax.model.build_model(trainer.config.model, gptjax.model.Execution(attention="plain", plain=True))

    def loss(params):
        seen.clear()
        (x, head, _), sent = model.forward(params, batch.inputs_BT, segments_BT=segments, mutable="activations")
        nats = -jnp.take_along_axis(jax.nn.log_softmax(head.logits(x)), batch.targets_BT[..., None], -1)[..., 0]
        return (nats * batch.weights_BT).sum() / batch.weights_BT.sum(), (sent["activations"]["."][1], seen["qk"])

    gradient, (outputs_LBTD, pairs) = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(before))
    moved = jax.tree.map(np.subtract, after["blocks"], before["blocks"])
    expected = {
        "grad_norm": by_layer(gradient["blocks"]["attention"]),
        "update_ratio": by_layer(moved) / by_layer(before["blocks"]),
        "weight_norm": by_layer(before["blocks"]),
        "residual_rms": np.sqrt(np.square(outputs_LBTD[:, segments >= 0]).mean(axis=(1, 2))),
        "attention_logit_max": [plain_logit(*qk, segments, w).max() for qk, w in zip(pairs, (3, 8, 3), strict=True)],
    }
    assert layers == {name: pytest.approx(list(values), rel=1e-3) for name, values in expected.items()}


@pytest.mark.one_version
def test_attentions_of_any_number_and_kind():
    """Layer 0 has two, layer 1 one that does not call `attend`, layer 2 one that calls it in a `cond`, layer 3 none."""
    seen = {}

    @gptjax.register("attention", "varied")
    def varied(layer, q, k, v, *_):
        jax.debug.callback(lambda *qk, at=(layer.index, layer.name): seen.update({at: qk}), q, k)
        if layer.index == 2:
            return jax.lax.cond(q.sum() > 0, layer.attend, lambda *qkv: qkv[0], q, k, v)
        return v if layer.index else layer.attend(q, k, v)

    @gptjax.register("block", "varied")
    def block(layer, x):
        names = [["a", "b"], ["a"], ["b"], []][layer.index]
        return x + sum(layer.attention(x, name) for name in names)

    trainer = small_trainer(model__block="varied", model__attention="varied", model__num_layers=4)
    pure = functools.partial(layer_figures, trainer.config, trainer.model, trainer.optimizer, 1)
    found = jax.jit(pure)(trainer.initial_state(), small_batch())["attention_logit_max"].tolist()
    jax.effects_barrier()
    each = {at: plain_logit(*map(np.array, qk), np.zeros((4, 8)), 8).max() for at, qk in seen.items()}
    assert found == pytest.approx([max(each[0, "a"], each[0, "b"]), each[1, "a"], each[2, "b"], -np.inf], rel=1e-4)


@pytest.mark.one_version
def test_the_toy_has_no_logits_and_frozen_layers_do_not_move(tmp_path):
    settings = {"train.steps": 2, "train.diagnostics_every": 2, "train.trainable": ["head"], "train.sample_tokens": 0}
    gptjax.train(gptjax.load_config("toy", settings), tmp_path)
    layers = metrics(tmp_path)[-1]["layers"]
    assert (layers["attention_logit_max"], layers["grad_norm"], layers["update_ratio"]) == ([None], [0], [0])
    assert 0 < layers["residual_rms"][0] < 1  # Of a tanh.


def test_the_run_is_as_without_and_a_line_survives_a_failure_at_its_step(train, unbroken, tmp_path, monkeypatch):
    settings = {"train__diagnostics_every": 5, "train__log_every": 7}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(gptjax.Trainer, "evaluation_sums", lambda *_: 1 / 0)
        train(tmp_path, **settings)
    assert metrics(tmp_path)[-1]["step"] == 7  # Step 10 is saved, and not yet logged.
    train(tmp_path, **settings)
    lines = metrics(tmp_path)
    layers = {line["step"]: line.pop("layers") for line in lines if "layers" in line}
    assert lines == [line for line in metrics(unbroken) if line["step"] in (1, 5, 7, 10, 14, 15, 20)]
    assert list(layers) == [5, 10, 15, 20]
    point = charted(tmp_path / "tensorboard")[10]["layers/residual_rms/1"]
    assert point.simple_value == layers[10]["residual_rms"][1]


@pytest.mark.one_version
@pytest.mark.parametrize(("name", "key"), [("layers", "diagnostics_every"), ("skipped", "skip_spikes")])
def test_an_extensions_figure_may_have_our_name_only_while_ours_is_off(name, key):
    gptjax.register("block", name)(lambda layer, x: layer.log(name, 1) or x * layer.weight("w", (1,)))
    assert name in small_trainer(model__block=name).lower().out_info[1]
    with pytest.raises(gptjax.Error, match=f"logs '{name}', and so does train.{key}"):
        small_trainer(model__block=name, **{f"train__{key}": 5}).lower()

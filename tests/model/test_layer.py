"""What an extension can do through its layer: rearrange a block, declare weights, log, and add a loss."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from extended import assert_close, one_step, small_batch, small_trainer
from small_models import CLASSIC, stored_model

import gptjax
from gptjax.inference import LanguageModel
from gptjax.model import WeightSpec

EXPERTS = 3


@pytest.fixture(scope="module", autouse=True)
def registered():
    @gptjax.register("block", "copy")
    def copy(layer, x_BTD):
        x_BTD = x_BTD + layer.attention(layer.norm("attention_norm", x_BTD))
        return x_BTD + layer.mlp(layer.norm("mlp_norm", x_BTD))

    @gptjax.register("block", "counting", pull=0.5)
    def counting(layer, x_BTD):
        """Its stream is the tokens' embedding throughout, so NumPy can follow it."""
        shift_D = layer.weight("shift", x_BTD.shape[-1:])
        layer.log("index", layer.index)
        layer.log("largest", x_BTD.max())
        layer.add_loss("pull", layer.config.pull * (layer.index + 1) * jnp.square(x_BTD - shift_D).mean())
        layer.sow("intermediates", "first", x_BTD[0, 0, 0] + layer.index)
        return x_BTD

    @gptjax.register("mlp", "stacked")
    def stacked(layer, x_BTD):
        c = layer.config
        up = layer.weight("up", (EXPERTS, c.d_model, c.mlp_width), "matrix", axes=(None, "embed", "mlp"))
        down = layer.weight("values", (EXPERTS, c.mlp_width, c.d_model), "matrix", axes=(None, "mlp", "embed"))
        table_VD = layer.weight("table", (c.vocab_size, c.d_model), "embedding", axes=("vocab", "embed"))
        assert up.dtype == down.dtype == table_VD.dtype == jnp.float32
        y_BTD = jnp.einsum("btnf,nfd->btd", jnp.tanh(jnp.einsum("btd,ndf->btnf", x_BTD, up)), down)
        return layer.weight("gain", (), "norm") * y_BTD / EXPERTS + table_VD[layer.tokens_BT]

    @gptjax.register("optimizer", "descent")
    def descent(config, specs):
        return optax.identity()


@pytest.mark.one_version
def test_a_copy_of_the_built_in_block_takes_the_same_step_with_dropout():
    ours, theirs = (one_step(small_trainer(model__block=name, model__dropout=0.2)) for name in ("pre_norm", "copy"))
    assert_close(theirs, ours, atol=1e-6)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"train__scan_layers": True, "train__microbatch_size": 2},
        {"train__remat": "full", "train__scan_layers": False, "train__microbatch_size": 1},
        {"train__remat": "matmuls", "model__sliding_window": 2, "model__window_pattern": "SL"},
    ],
)
def test_figures_and_losses_are_those_of_the_formula(how):
    plain = {"optimizer__name": "descent", "optimizer__clip_norm": 0, "optimizer__learning_rate": 1.0}
    trainer = small_trainer(model__block="counting", model__positions="rope", **plain, **how)
    before, after, metrics = one_step(trainer)
    batch, x_BTD = small_batch(), before["token_embedding"][small_batch().inputs_BT]
    assert metrics["index"].tolist() == [0, 1, 2]
    assert metrics["largest"] == pytest.approx([x_BTD.reshape(trainer.passes, -1).max(axis=1).mean()] * 3)
    assert metrics["pull"] == pytest.approx(0.5 * (1 + 2 + 3) * np.square(x_BTD).mean(), rel=1e-5)
    assert_close(after["blocks"]["shift"], np.outer([1, 2, 3], x_BTD.mean(axis=(0, 1))) / 16)

    centred = x_BTD - x_BTD.mean(axis=-1, keepdims=True)
    logits = centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 1e-5) @ before["head"].T
    nats = np.log(np.exp(logits).sum(axis=-1)) - np.take_along_axis(logits, batch.targets_BT[..., None], -1)[..., 0]
    assert metrics["loss"] == pytest.approx(np.average(nats, weights=batch.weights_BT), rel=1e-5)


@pytest.mark.parametrize("scan", [False, True])
def test_sown_values_leave_the_model_and_cost_nothing_unless_asked_for(scan):
    trainer, tokens = small_trainer(model__block="counting", train__scan_layers=scan), small_batch().inputs_BT
    params = trainer.initial_state().params
    _, sown = trainer.model.forward(params, tokens, mutable=["intermediates"])
    first = params["token_embedding"][tokens[0, 0], 0] + params["position_embedding"][0, 0]
    assert_close(sown["intermediates"]["first"][0], first + np.arange(3))
    assert "maximum" not in jax.jit(trainer.model.forward).lower(params, tokens).as_text()


@pytest.mark.one_version
def test_a_stack_is_drawn_and_counted_like_a_built_in_matrix():
    shape = {"model__d_model": 64, "model__init_std": 0.02, "model__mup_base_width": 16}
    trainer = small_trainer(model__mlp="stacked", **shape)
    assert trainer.specs["blocks"]["mlp"]["up"] == WeightSpec(
        (3, 3, 64, 256), ("layers", None, "embed", "mlp"), "matrix"
    )
    mlp = trainer.initial_state().params["blocks"]["mlp"]
    assert np.std(mlp["up"]) == pytest.approx(0.02 / 4**0.5, rel=0.02)
    assert np.std(mlp["values"]) == pytest.approx(0.02 / 4**0.5 / 6**0.5, rel=0.02)
    assert len({matrix.tobytes() for layer in np.asarray(mlp["up"]) for matrix in layer}) == 9
    dense, more = small_trainer(**shape), 3 * 2 * (EXPERTS - 1) * 64 * 256
    assert trainer.parameters - dense.parameters == more + 3 * (11 * 64 + 1 - 256 - 64)
    assert trainer.flops_per_token - dense.flops_per_token == 6 * more


@pytest.mark.one_version
def test_a_stack_is_decayed_scaled_by_mup_and_given_to_muon():
    def direction(gradient, **overrides):
        trainer = small_trainer(model__mlp="stacked", model__num_layers=1, **overrides)
        params = jax.tree.map(lambda spec: np.full(spec.shape, 2, np.float32), trainer.specs)
        gradient = jax.tree.map(lambda w: np.float32(gradient(w.shape)), params)
        return jax.jit(trainer.optimizer.update)(gradient, trainer.optimizer.init(params), params)[0]["blocks"]["mlp"]

    adam = direction(np.ones, model__mup_base_width=4, optimizer__weight_decay=0.5)
    assert [np.mean(adam[name]) for name in ("up", "table", "gain")] == pytest.approx([1 / 4 + 1, 1 + 1, 1], rel=1e-4)
    muon = direction(np.random.default_rng(0).standard_normal, optimizer__name="muon", optimizer__weight_decay=0)
    singular = np.linalg.svd(muon["up"], compute_uv=False) / (0.2 * 64**0.5)
    assert singular.shape == (1, EXPERTS, 16) and singular.min() > 0.65 and singular.max() < 1.25


@pytest.mark.one_version
def test_a_stack_is_quantized_exported_and_planned(tmp_path):
    stored = stored_model(CLASSIC, mlp="stacked", d_model=64)
    exact, rounded = LanguageModel(stored), LanguageModel(stored.quantized("int8"))
    assert rounded.params["blocks"][1]["mlp"]["up"].values.dtype == np.int8
    tokens = [list(range(20))]
    widened, up = stored.quantized("int8").read_params(), stored.read("mlp.up", 1)
    units = np.abs(up).max(axis=1, keepdims=True) / 127  # For each output of each matrix.
    assert_close(widened["blocks"]["mlp"]["up"][1], np.rint(up / units) * units)
    assert_close(rounded.logits(tokens), exact.with_params(widened).logits(tokens), atol=1e-3)
    for name, lm in (("exact", exact), ("rounded", rounded)):
        lm.export(tmp_path / name)
        np.testing.assert_array_equal(gptjax.load(tmp_path / name).logits(tokens), lm.logits(tokens))
    plan = gptjax.plan(gptjax.config.Config(model=stored.config), "h100")
    assert plan.weight_bytes["int8"] == sum(w.nbytes for w in jax.tree.leaves(rounded.params))


@pytest.mark.one_version
def test_a_block_may_have_no_weights_and_is_read_anew_when_registered_again():
    gptjax.register("block", "changing")(lambda layer, x: x)
    bare = small_trainer(model__block="changing")
    assert one_step(bare)[1]["blocks"] == {}
    gptjax.register("block", "changing")(lambda layer, x: x + layer.weight("shift", (16,)))
    assert small_trainer(model__block="changing").parameters == bare.parameters + 3 * 16


@pytest.mark.one_version
def test_a_python_branch_on_the_index_works_unrolled_and_is_explained_under_scan():
    gptjax.register("block", "first_only")(lambda layer, x: x + layer.mlp(x) if layer.index == 0 else x)
    before, after, _ = one_step(small_trainer(model__block="first_only", optimizer__weight_decay=0))
    moved = np.abs(after["blocks"]["mlp"]["up"]["kernel"] - before["blocks"]["mlp"]["up"]["kernel"]).max(axis=(1, 2))
    assert (moved > 0).tolist() == [True, False, False]
    with pytest.raises(gptjax.Error, match=r"model.block=first_only.*jnp.where.*train.scan_layers=false"):
        small_trainer(model__block="first_only", train__scan_layers=True).lower()


@pytest.mark.one_version
def test_a_trained_model_is_tuned_in_another_block_and_window_if_its_weights_fit(train, unbroken, tmp_path):
    tuning = {"train__init_from": unbroken, "train__steps": 2, "model__sliding_window": 4}
    train(tmp_path / "run", model__block="copy", train__stop_after=1, **tuning)
    assert train(tmp_path / "run", model__block="copy", **tuning).status == "finished"
    config = gptjax.load(tmp_path / "run").config
    assert (config.block, config.sliding_window) == ("copy", 4)
    with pytest.raises(gptjax.Error, match=r"model.block=counting declares other weights"):
        train(tmp_path / "other", model__block="counting", **tuning)


def test_the_configured_parts_compute_in_the_runs_type_whatever_they_are_given():
    """A weight is float32, and so is whatever is multiplied by one."""
    gptjax.register("block", "scaled")(lambda layer, x: layer.mlp(layer.attention(x * layer.weight("w", (), "norm"))))
    gptjax.register("attention", "sharp")(
        lambda layer, q, k, v, *_: layer.attend(q * layer.weight("w", (), "norm"), k, v)
    )
    trainer = small_trainer(model__block="scaled", model__attention="sharp", train__dtype="bfloat16")
    operands = re.findall(r"dot_general.* : \((.*)\) ->", trainer.lower().as_text())
    assert operands and not any("f32" in pair for pair in operands)


@pytest.mark.one_version
def test_sparse_experts_may_use_ragged_products():
    @gptjax.register("mlp", "sparse")
    def sparse(layer, x_BTD):
        x_ND, w_EDD = x_BTD.reshape(-1, 16), layer.weight("w", (2, 16, 16), "matrix")
        expert_N = (x_ND[:, 0] > 0).astype(jnp.int32)
        order_N = jnp.argsort(expert_N)
        y_ND = jax.lax.ragged_dot(x_ND[order_N], w_EDD, jnp.bincount(expert_N, length=2))[jnp.argsort(order_N)]
        layer.log("error", jnp.abs(y_ND - jnp.einsum("nd,nde->ne", x_ND, w_EDD[expert_N])).max())
        return y_ND.reshape(x_BTD.shape) / (1 + layer.index.astype(jnp.float32))

    assert one_step(small_trainer(model__mlp="sparse"))[2]["error"].max() < 1e-5


def then(*_):
    return _[-1]


class Unsummed(gptjax.Objective):
    def loss(self, x_BTD, head, batch):
        return batch.weights_BT


class Unwrapped(gptjax.Objective):
    def examples(self, batch, keys_B):
        return tuple(batch)


class Forgetful(gptjax.Objective):
    def loss(self, x_BTD, head, batch):
        super().loss(x_BTD, head, batch)


class FewRows(gptjax.Objective):
    def loss(self, x_BTD, head, batch):
        return super().loss(x_BTD, gptjax.Head(head.table_VD[:5]), batch)


class Shortened(gptjax.Objective):
    def loss(self, x_BTD, head, batch):
        return super().loss(x_BTD[:, 1:], head, batch)


class Early(gptjax.Objective):
    def examples(self, batch, keys_B):
        return then(self.layer, batch)


MISTAKES = {
    r"shape, here \(1, 1, 16\), not \(1, 1, 8\)": ("mlp", lambda layer, x: x[..., :8]),
    r"shape, here \(4, 8, 16\), not \(4, 1, 16\)": ("mlp", lambda layer, x: x[:, :1]),
    r"not NoneType": ("block", lambda layer, x: None),
    r"not tuple": ("attention", lambda layer, q, k, v, *_: (q, k)),
    r"TypeError: dot_general": ("mlp", lambda layer, x: x @ layer.weight("w", (3, 16), "matrix")),
    r"mlp.w has the unknown axis 'embd'": ("mlp", lambda layer, x: x + layer.weight("w", (16,), axes=("embd",))),
    r"unknown axis 'hidden'": ("mlp", lambda layer, x: layer.linear("up", x, 16, ("embed", "hidden"))),
    r"but the axes": ("mlp", lambda layer, x: x @ layer.weight("w", (16, 16), "matrix", axes=("embed",))),
    r"role='kernel' is unknown": ("mlp", lambda layer, x: x @ layer.weight("w", (16, 16), "kernel")),
    r"cannot be a matrix": ("mlp", lambda layer, x: x * layer.weight("w", (16,), "matrix")),
    r"cannot have the axes": ("mlp", lambda layer, x: layer.shard(x, "batch", "time", None)),
    r"without a dot": ("mlp", lambda layer, x: x * layer.weight("a.b", (16,))),
    r"no weight w of shape \(8, 1\)": ("block", lambda layer, x: x * layer.weight("w", (x.shape[1], 1))),
    r"every layer": ("block", lambda layer, x: x + layer.weight("w", (16,)) if layer.index else x),
    r"name 'w' is used twice": ("mlp", lambda layer, x: x * layer.weight("w", (16,)) + layer.weight("w", (16,))),
    r"name 'n' is used twice": ("block", lambda layer, x: layer.norm("n", layer.norm("n", x))),
    r"name 'mlp' is used twice": ("block", lambda layer, x: layer.mlp(layer.mlp(x))),
    r"figure 'a' is used twice": ("mlp", lambda layer, x: then(layer.log("a", 1), layer.add_loss("a", 1), x)),
    r"state 'h' is used twice": ("block", lambda layer, x: sum(layer.history("h", x, 2)[:, :, 0] for _ in "ab")),
    r"'a' must be a scalar": ("mlp", lambda layer, x: then(layer.log("a", x.mean(axis=(0, 1))), x)),
    r"logs 'loss' already": ("mlp", lambda layer, x: then(layer.add_loss("loss", 1), x)),
    r"logs 'step' already": ("block", lambda layer, x: then(layer.log("step", 1), x)),
    r"some layers only": ("block", lambda layer, x: then(layer.index == 1 and layer.log("a", 1), x)),
    r"first axis": ("block", lambda layer, x: layer.scan("s", lambda s, x: (s, x), jnp.zeros(16), x)),
    r"Only an attention": ("block", lambda layer, x: layer.attend(x, x, x)),
    r"an Optax transformation": ("optimizer", lambda config, specs: None),
    r"shapes of the weights": ("optimizer", lambda *_: optax.stateless(lambda g, _: jax.tree.map(jnp.sum, g))),
    r"a sum over the targets": ("objective", Unsummed),
    r"a gptjax.Batch, not tuple": ("objective", Unwrapped),
    r"the targets, not None": ("objective", Forgetful),
    r"table must be \(11, 16\), not \(5, 16\)": ("objective", FewRows),
    r"targets_BT must be \(4, 7\)": ("objective", Shortened),
    r"Only `loss` can": ("objective", Early),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_before_the_first_step(message):
    kind, thing = MISTAKES[message]
    gptjax.register(kind, "faulty")(thing)
    key = {"optimizer": "optimizer.name", "objective": "train.objective"}.get(kind, f"model.{kind}")
    with pytest.raises(gptjax.Error, match=f"^The extension {key}=faulty .*{message}") as raised:
        small_trainer(**{key: "faulty"}).lower()
    assert "\n" not in str(raised.value)


def test_only_the_innermost_extension_is_blamed_with_its_line_and_nothing_is_written(train, tmp_path):
    @gptjax.register("mlp", "dividing")
    def dividing(layer, x_BTD):
        return x_BTD * (1 / 0)

    line = dividing.__code__.co_firstlineno + 2
    with pytest.raises(gptjax.Error, match=rf"^The extension model.mlp=dividing failed in \S+, line {line}: ZeroDiv"):
        train(tmp_path / "run", model__block="copy", model__mlp="dividing")
    assert not (tmp_path / "run").exists()

"""Walks every key against each mode that could pass it over. It must take effect, or be named in a message."""

import functools
import hashlib
import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import gptjax
from gptjax.config import Config, build, flatten, resolve
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.model import Execution, build_model
from gptjax.research.sweep.grid import expand
from gptjax.run.resume import require_same_settings
from gptjax.run.settings import inherit, settle
from gptjax.run.unused import announce_unused, require_swept_keys_used
from gptjax.storage.run.workdir import Workdir
from gptjax.storage.stored import StoredModel
from gptjax.training.optimizers import build_optimizer
from gptjax.training.step import State, train_step

pytestmark = pytest.mark.one_version

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEYS = list(flatten(Config()))
SMALL = {"num_layers": 1, "d_model": 8, "num_heads": 2, "context_length": 8, "vocab_size": 257}
# Any other key is halved, doubled or flipped. A new one that cannot be must join these, or the walks fail.
OTHERS = {
    "model": {"architecture": "toy", "num_kv_heads": 1, "head_dim": 2, "d_ff": 4, "norm": "rmsnorm", "mlp": "relu2"}
    | {"attention": "own_value", "positions": "rope", "logit_cap": 5.0, "mup_base_width": 4, "block": "no_attention"}
    | {"sliding_window": 2, "window_pattern": "L", "rope_factor": 8.0, "convolution": 2, "ngram_length": 2},
    "data": {"source": "a", "mixture": ("a",), "weights": (1.0,), "val_source": "a", "max_tokens": 9, "format": "csv"}
    | {"max_val_tokens": 9, "encoding": "gbk", "text_field": "a", "prompt_field": "a", "tokenizer": "char"}
    | {"tfds_dir": "a", "workers": 1, "prompt_template": "{a}", "separator": "a", "token_dtype": "uint32"}
    | {"packing": "whole", "end_token": "a", "val_sets": ("a=b",)},
    "optimizer": {"name": "muon", "schedule": "linear"},
    "train": {"microbatch_size": 1, "device_memory_gb": 1.0, "sequence_length": 4, "objective": "squared"}
    | {"dtype": "bfloat16", "precision": "fast", "remat": "full", "scan_layers": True, "attention_kernel": "plain"}
    | {"attention_block": 2, "init_from": "b", "stop_after": 1, "sample_prompts": ("a",), "wandb_project": "a"}
    | {"trainable": ("head",), "branch_from": "b@1", "skip_spikes": 6.0, "eval_tasks": ("a",), "eval_tasks_limit": 1}
    | {"lora_rank": 2, "epochs": 2.0, "minutes": 2.0},
    "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
}


class Squared(gptjax.Objective):
    def loss(self, x_BTD, head, batch):
        return jnp.square(head.logits(x_BTD)).sum()


@pytest.fixture(scope="module", autouse=True)
def parts():
    gptjax.register("block", "no_attention")(lambda layer, x: x + layer.mlp(x))
    gptjax.register("attention", "own_value")(lambda layer, q, k, v, _, seen: q * k.mean() * v.mean() * seen.mean())
    gptjax.register("mlp", "square", gain=1.0)(
        lambda layer, x: layer.config.gain * layer.linear("w", x, layer.config.d_model, ("mlp", "embed"))
    )
    gptjax.register("optimizer", "momentum")(lambda config, _: optax.trace(config.optimizer.beta1))
    gptjax.register("objective", "squared", keep_prob=0.5, sample_rate=0.5, attention_weight=0.5)(Squared)
    gptjax.register("objective", "inherited")(type("Inherited", (gptjax.Objective,), {}))


def config_of(mode, overrides=None):
    """The mode stands for a config file, and the overrides for flags."""
    values = {"model": dict(SMALL), "data": {}, "optimizer": {}, "train": {}, "mesh": {}}
    for key, value in (mode | (overrides or {})).items():
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    return replace(build(Config, values), overridden=tuple(overrides or ()))


def changed(config, key):
    section, _, name = key.rpartition(".")
    value = flatten(config)[key]
    if name in OTHERS.get(section, {}):
        value = OTHERS[section][name]
    elif isinstance(value, bool):
        value = not value
    else:
        value = value // 2 or value + 1 if isinstance(value, int) else value / 2 or 0.25
    return {key: value} | ({"data.mixture": ("a",)} if key == "data.weights" else {})


def source_of(config):
    return StoredModel(resolve(config).model, ByteTokenizer(), read=None)


def test_with_init_from_each_key_is_applied_refused_or_warned_of(capsys):
    mode, refused, warned = {"train.init_from": "a"}, set(), set()
    source, usual = source_of(config_of({})), config_of(mode)
    for key in KEYS:
        try:
            asked = inherit(config_of(mode, changed(usual, key)), None, source)
        except gptjax.Error as error:
            assert key in str(error) and "train.init_from" in str(error)
            refused.add(key)
            continue
        assert flatten(settle(asked))[key] == changed(usual, key)[key], key
        announce_unused(asked, 257)
        warned |= set(re.findall(r"Warning: (\S+)=.* with train.init_from", capsys.readouterr().err))
    applied = {key[6:] for key in KEYS if key.startswith("model.") and key not in refused}
    numbers = {"dropout", "context_length", "rope_theta", "norm_eps", "logit_cap", "sliding_window"}
    numbers |= {"rope_factor", "rope_original_context", "rope_low_freq_factor", "rope_high_freq_factor"}
    assert applied == numbers | {"window_pattern", "attention", "mlp"}
    assert {key for key in refused if not key.startswith("model.")} == {"data.tokenizer"}
    assert warned == {"data.vocab_size", "data.sample_chars"}


def test_with_init_from_a_files_shape_gives_way_and_an_override_that_agrees_passes(capsys):
    source = source_of(config_of({"model.positions": "rope"}))
    file = {"train.init_from": "a", "model.d_model": 64, "model.num_layers": 3}
    flags = {"model.d_ff": 32, "model.num_heads": 2, "model.context_length": 32, "data.tokenizer": "byte"}
    model = inherit(config_of(file, flags), None, source).model
    assert (model.d_model, model.num_layers, model.context_length) == (8, 1, 32)  # Rotary positions have no table.
    assert "width 8, context 32. It replaces the config's model.num_layers, model.d_model," in capsys.readouterr().err
    with pytest.raises(gptjax.Error, match=r"model\.context_length=32 declares other weights"):
        inherit(config_of(file, flags), None, source_of(config_of({})))


def test_a_resume_refuses_each_key_that_the_manual_does_not_let_change():
    mode, allowed = {"train.objective": "squared", "data.tokenizer": "bpe"}, set()
    stored = resolve(usual := config_of(mode))
    for key in flatten(stored):
        overrides = {key: "next_token"} if key == "train.objective" else changed(usual, key)
        try:
            require_same_settings(config_of(mode, overrides), stored, Workdir("run"))
            allowed.add(key)
        except gptjax.Error as error:
            assert f"{key} is" in str(error)
    by_fingerprint = {key for key in KEYS if key.startswith("data.")} - {"data.tokenizer", "data.vocab_size"}
    manual = "microbatch_size device_memory_gb remat scan_layers attention_kernel attention_block deterministic "
    manual += "log_every wandb_project checkpoint_every checkpoint_minutes keep_checkpoints keep_best "
    manual += "sample_prompts sample_tokens eval_every stop_after "
    manual += "keep_every diagnostics_every eval_tasks eval_tasks_limit sample_every"
    others = {"mesh.data", "mesh.fsdp", "mesh.tensor", "model.vocab_size"}
    assert allowed == by_fingerprint | others | {f"train.{name}" for name in manual.split()}


def text_of(function, *arguments):
    return hashlib.sha256(re.sub("0x[0-9a-f]+", "", str(jax.make_jaxpr(function)(*arguments))).encode()).hexdigest()


def model_program(config):
    model = build_model(config.model, Execution(attention="plain", plain=True))
    tokens = jnp.zeros((1, config.sequence_length), jnp.int32)

    def run(key):
        x, head, _ = model.forward(model.initial_params(key), tokens, keys_B=key[None])
        return head.logits(x)

    return text_of(run, jax.random.key(0))


def step_program(config):
    model = build_model(config.model)
    optimizer, ids = build_optimizer(config, model.specs()), jnp.zeros((1, 2), jnp.int32)

    def run(params, step):
        state = State(step, step, params, optimizer.init(params))
        return train_step(config, model, optimizer, 1, state, gptjax.Batch(ids, ids, ids * 1.0, None))

    return text_of(run, jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, "float32"), model.specs()), 0)


TOY = {"model.architecture": "toy"}


@pytest.mark.parametrize(
    ("program", "prefix", "mode"),
    [
        (model_program, "model.", {"model.norm": "rmsnorm"}),
        (model_program, "model.", TOY),
        (model_program, "model.", {"model.block": "no_attention", "model.mlp": "square"}),
        (step_program, "optimizer.", TOY),
        (step_program, "optimizer.", TOY | {"optimizer.name": "momentum", "optimizer.schedule": "wsd"}),
        (
            step_program,
            ("optimizer.muon", "optimizer.decay"),
            TOY | {"optimizer.name": "muon", "optimizer.schedule": "wsd"},
        ),
        (step_program, "train.z_loss", TOY | {"train.objective": "squared"}),
        (step_program, "train.z_loss", TOY | {"train.objective": "inherited"}),
    ],
)
def test_a_key_is_warned_of_just_if_it_leaves_the_program_as_it_is(program, prefix, mode, capsys):
    base, wrong = config_of(mode), []
    usual = program(resolve(base))
    for key in [key for key in KEYS if key.startswith(prefix) and key not in ("model.vocab_size", *mode)]:
        try:
            config = config_of(mode, changed(base, key))
        except gptjax.Error:
            continue
        announce_unused(config, 257)
        warned = f"Warning: {key}=" in capsys.readouterr().err
        if warned != (program(resolve(config)) == usual):
            wrong.append((key, warned))
    assert wrong == []


@pytest.mark.parametrize(
    ("mode", "flags", "said"),
    [
        ({"model.attention": "own_value"}, {"train.attention_kernel": "plain"}, "with model.attention=own_value"),
        ({"model.mlp": "square"}, {"train.attention_kernel": "plain", "model.gain": 2.0}, None),
        ({}, {"model.gain": 2.0}, "Warning: model.gain=2.0 has no effect without the extension"),
        ({}, {"model.vocab_size": 300}, "Warning: model.vocab_size=300 has no effect on training"),
        ({"train.dtype": "bfloat16"}, {"train.precision": "fast"}, "Warning: train.precision=fast"),
        ({"optimizer.schedule": "constant"}, {"optimizer.final_fraction": 0.5}, "Warning: optimizer.final_fraction"),
        ({"data.tokenizer": "char"}, {"data.vocab_size": 99}, "Warning: data.vocab_size=99"),
        ({"data.tokenizer": "word"}, {"data.vocab_size": 99}, None),
        ({"optimizer.muon_rms": 0.5}, {}, "optimizer.muon_rms=0.5 has no effect with optimizer.name=adamw."),
    ],
)
def test_what_is_said_of_other_idle_keys(mode, flags, said, capsys):
    announce_unused(config_of(mode, flags), 257)
    found = capsys.readouterr().err
    assert said in found if said else not found


@pytest.mark.parametrize("name", sorted(gptjax.config.loading.shipped_configs()))
def test_a_shipped_config_sets_no_idle_key(name, capsys):
    config = build(Config, gptjax.load_config(f"{name}:2" if name in ("modern", "portable") else name))
    announce_unused(config, config.model.vocab_size or 1)
    assert not capsys.readouterr().err


def test_plan_warns_too(capsys):
    gptjax.plan(gptjax.load_config("toy", {"optimizer.decay_fraction": 0.2}), "v5e-1")
    assert (
        "Warning: optimizer.decay_fraction=0.2 has no effect with optimizer.schedule=cosine" in capsys.readouterr().err
    )


def test_a_sweep_over_a_key_that_no_run_uses_is_refused(tmp_path):
    runs = functools.partial(expand, config_of({}), runs=None)
    require_swept_keys_used(runs({"optimizer.name": ["adamw", "muon"], "optimizer.muon_rms": [0.1, 0.2]}))
    for key in ("optimizer.muon_rms", "model.rope_theta", "model.vocab_size", "model.gain"):
        with pytest.raises(gptjax.Error, match=f"{key} has no effect .* would be alike"):
            require_swept_keys_used(runs({"seed": [0, 1], key: [2, 3]}))
    with pytest.raises(gptjax.Error, match="rope_theta has no effect"):
        require_swept_keys_used(expand(config_of({}), {}, [{}, {"model.rope_theta": 5}]))
    require_swept_keys_used(expand(config_of({}), {}, [{}, {"model.norm": "rmsnorm", "model.norm_bias": False}]))
    tuning = gptjax.load_config("toy", {"train.init_from": FIXTURES / "0.1.0/float32"})
    with pytest.raises(gptjax.Error, match=r"model\.d_ff=3 cannot apply"):
        gptjax.sweep(tuning, tmp_path, {"model.d_ff": [3, 5]}, dry_run=True)

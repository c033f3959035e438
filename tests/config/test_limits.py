"""Absurd numbers are refused by name, and the largest real runs are not."""

import re
import resource
import sys
import typing

import pytest

import gptjax
from gptjax.config import Config, build, resolve
from gptjax.config.schema import key_types
from gptjax.main import parse

pytestmark = pytest.mark.one_version

NUMBERS = [key for key, kind in key_types().items() if {int, float} & {kind, *typing.get_args(kind)}]
LISTS = [key for key, kind in key_types().items() if typing.get_origin(kind) is tuple]


@pytest.mark.parametrize("value", ["1e39", "1e300", "-1", "nan", "inf", "9" * 5000], ids=lambda value: value[:5])
def test_every_number_has_a_range(value):
    assert {"seed", "data.weights", "mesh.tensor", "optimizer.clip_norm"} < set(NUMBERS)
    for key in NUMBERS:
        with pytest.raises(gptjax.Error, match=rf"^{key}=.{{1,40}} (must|should) be"):
            gptjax.load_config("tiny", {key: value})


def test_every_list_has_a_longest():
    assert len(LISTS) >= 4
    for key in LISTS:
        with pytest.raises(gptjax.Error, match=f"{key} has 5,000 entries"):
            gptjax.load_config("tiny", {key: ["1"] * 5000})


def test_an_extensions_numbers_fit_the_types_that_compute_with_them():
    gptjax.register("mlp", "counted", copies=1, gain=1.0)(lambda layer, x: x)
    for key, value in (("model.copies", 1e19), ("model.gain", -1e39)):
        with pytest.raises(gptjax.Error, match=f"{key}=.* must be"):
            gptjax.load_config("tiny", {"model.mlp": "counted", key: value})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.vocab_size": "1e9"}, "data.vocab_size=1000000000 must be at most"),
        ({"train.batch_size": "1e9"}, "train.batch_size=1000000000 must be at most"),
        ({"model.num_layers": "1e19"}, "model.num_layers=1e+19 must be at most"),
        ({"seed": 2**32}, "must be at most 4294967295"),
        ({"train.steps": 2**31}, "must be at most 2147483647"),
        ({"model.dropout": 1}, "must be below 1"),
        ({"optimizer.epsilon": 0}, "must be above 0"),
        ({"train.batch_size": 10**6, "model.context_length": 10**6}, "tokens a step"),
        ({"model.num_heads": 10**4, "model.head_dim": 10**6}, "times model.head_dim"),
        ({"model.context_length": 10**7, "train.attention_block": 1}, "blocks"),
    ],
)
def test_absurd_values_and_products_are_refused_without_a_model(overrides, message):
    with pytest.raises(gptjax.Error, match=re.escape(message)):
        resolve(build(Config, gptjax.load_config("tiny", overrides)))


def test_a_huge_cap_or_interval_still_means_never():
    keys = ["eval_every", "checkpoint_every", "keep_checkpoints", "final_eval_tokens", "stop_after"]
    config = gptjax.load_config("tiny", {f"train.{key}": sys.maxsize for key in keys})
    assert min(config.train[key] for key in keys) >= sys.maxsize


def test_llama_405b_can_be_planned():
    """Its shape is in table 3 of "The Llama 3 Herd of Models", and its weights number 405,853,388,800."""
    shape = {"num_layers": 126, "d_model": 16_384, "d_ff": 53_248, "num_heads": 128, "num_kv_heads": 8}
    shape |= {"vocab_size": 128_256, "context_length": 131_072, "norm": "rmsnorm", "positions": "rope"}
    shape |= {"mlp": "swiglu", "mlp_bias": False, "attention_out_bias": False}
    run = {"mesh.tensor": 8, "train.batch_size": 2048, "train.sequence_length": 8192, "train.steps": 1_200_000}
    config = gptjax.load_config("125m", {f"model.{key}": value for key, value in shape.items()} | run)
    assert gptjax.plan(config, "h100-16384").parameters == 405_853_388_800


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__batch_size": 10**6, "model__context_length": 1000, "train__device_memory_gb": 8}, "Batches of 1,0"),
        ({"model__num_layers": 4096, "model__d_model": 2**20, "model__context_length": 2**24}, "needs about"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_data_is_read(train, tmp_path, overrides, message):
    with pytest.raises(gptjax.Error, match=message):
        train(tmp_path / "run", data__source="missing.txt", **overrides)


def test_a_cap_on_the_address_space_counts_as_the_memory(run_file, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**28, 2**28))
    with pytest.raises(gptjax.Error, match="which has 268 MB"):
        next(gptjax.check(config=gptjax.load_config(run_file, {"model.d_model": 2048})))


@pytest.mark.parametrize("options", [{"mfu": 1e-320}, {"mfu": float("nan")}, {"price": 1e308}])
def test_a_plans_flags_have_ranges(options):
    with pytest.raises(gptjax.Error, match=f"--{min(options)}="):
        gptjax.plan(gptjax.load_config("tiny"), "v5e-8", **options)


def test_a_hopeless_step_is_not_compiled():
    with pytest.raises(gptjax.Error, match="nothing to compile"):
        gptjax.plan(gptjax.load_config("tiny", {"model.context_length": 2**24}), compile=True)


def test_the_number_of_processes_has_a_range():
    with pytest.raises(gptjax.Error, match=r"--num_processes=1e\+12 must be at most"):
        parse(["check", "--num_processes=1000000000000"])

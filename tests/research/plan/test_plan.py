import json
import os
import re

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import metrics
from safetensors.numpy import load_file
from small_models import CLASSIC, stored_model

import gptjax
from gptjax.config import Config, build
from gptjax.main import main
from gptjax.model import build_model
from gptjax.research.plan.compute import cpu_work
from gptjax.run.blueprint import Blueprint
from gptjax.storage.models import export_model
from gptjax.system.hardware import parse_hardware


def plan(name, overrides=None, hardware="v5e-8", **options):
    return gptjax.plan(gptjax.load_config(name, overrides), hardware, **options)


@pytest.mark.parametrize(
    ("name", "count"),
    [("toy", 188), ("shakespeare", 209_729), ("125m", 134_966_784), ("gpt2", 124_439_808), ("gpt3", 174_604_259_328)],
)
def test_the_shipped_configs_counts(name, count):
    found = plan(name, hardware="v5e-1")
    assert found.parameters == sum(found.breakdown.values()) == sum(w["parameters"] for w in found.weights) == count
    assert f"{count:,}" in repr(found)


def test_the_parts_that_are_known_by_hand():
    toy, gpt3 = plan("toy", hardware="h100"), plan("gpt3")
    assert (list(toy.breakdown.values()), toy.weight_bytes["float32"]) == ([52, 32, 104], 752)
    block = sum(w["parameters"] // w["layers"] for w in plan("shakespeare").weights if w["layers"])
    assert block == 12 * 64**2 + 10 * 64
    assert plan("125m").tied_parameters == plan("125m", {"model.tie_embeddings": True}).parameters == 110_390_784
    assert (gpt3.breakdown["token_embedding"], gpt3.weight_bytes["bfloat16"] // 10**9) == (617_558_016, 349)
    assert gpt3.flops == pytest.approx(3.14e23, rel=0.04)  # Brown et al., table D.1, which leaves attention out.
    assert gpt3.decoding_cache_bytes == 4 * 2 * 96 * 12_288 * 2048


SWITCHES = ("tie_embeddings", "qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias", "head_bias", "qk_norm")
MODELS = st.fixed_dictionaries(
    {
        **dict.fromkeys(SWITCHES, st.booleans()),
        **dict.fromkeys(("d_model", "d_ff", "context_length", "vocab_size"), st.integers(1, 40)),
        "num_layers": st.integers(1, 3),
        "convolution": st.integers(0, 3),
        "ngram_length": st.integers(1, 3),
        "ngram_rows": st.integers(1, 40),
        "num_heads": st.just(4),
        "num_kv_heads": st.sampled_from([1, 2, 4]),
        "head_dim": st.sampled_from([2, 6]),
        "norm": st.sampled_from(["layernorm", "rmsnorm"]),
        "positions": st.sampled_from(["learned", "rope"]),
        "mlp": st.sampled_from(["gelu", "swiglu"]),
    }
)


def formula(m):
    D, F, V, q, kv = m.d_model, m.d_ff, m.vocab_size, m.num_heads * m.head_dim, m.num_kv_heads * m.head_dim
    norm = D * (1 + (m.norm == "layernorm" and m.norm_bias))
    attention = (D + m.qkv_bias) * (q + 2 * kv) + (q + m.attention_out_bias) * D + 2 * m.head_dim * m.qk_norm
    mlp = (D + m.mlp_bias) * F * (1 + (m.mlp == "swiglu")) + (F + m.mlp_bias) * D
    tables = V * D * (2 - m.tie_embeddings) + m.context_length * D * (m.positions == "learned") + V * m.head_bias
    tables += m.ngram_rows * D * (m.ngram_length > 1)
    return m.num_layers * (2 * norm + attention + m.convolution * D + mlp) + norm + tables


@pytest.mark.one_version
@settings(max_examples=8)
@given(MODELS)
def test_the_plan_equals_real_weights_and_the_formula(model):
    config = gptjax.load_config("shakespeare", {f"model.{key}": value for key, value in model.items()})
    key = jax.random.key(0, impl="unsafe_rbg")  # It compiles fastest.
    weights = jax.tree.leaves(jax.jit(build_model(build(Config, config).model).initial_params)(key))
    found = gptjax.plan(config, "h100")
    assert found.parameters == sum(w.size for w in weights) == formula(config.model)
    assert found.weight_bytes["float32"] == sum(w.nbytes for w in weights)


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_the_files_are_those_of_a_real_export(run_file, unbroken, tmp_path, kind):
    gptjax.load(unbroken, quantize="int8" if kind == "int8" else None).export(tmp_path)
    real = {path.name: sum(x.nbytes for x in load_file(path).values()) for path in tmp_path.glob("*.safetensors")}
    found = plan(run_file)
    assert {name: sizes[kind] for name, sizes in found.export_files.items()} == real
    assert found.weight_bytes[kind] == sum(real.values())


@pytest.mark.parametrize(
    "overrides", [{}, {"model.mlp": "swiglu", "model.num_kv_heads": 4, "model.tie_embeddings": True}]
)
def test_flops_agree_with_xla(overrides):
    exact = {"model.num_layers": 2, "model.vocab_size": 8000, "train.attention_kernel": "plain", "train.batch_size": 2}
    config = gptjax.load_config("125m", overrides | exact)
    counted = gptjax.Trainer(config).lower().cost_analysis()["flops"]
    assert gptjax.plan(config, "h100").flops_per_token * 2048 == pytest.approx(counted, rel=0.05)


def test_time_and_cost():
    found = plan("gpt2", hardware="h100-8", mfu=0.5, price=20)
    flops = 19_560 * 512 * 1024 * (6 * (12 * 12 * 768**2 + 50_257 * 768) + 12 * 12 * 768 * 1024)
    assert found.seconds == pytest.approx(flops / (0.5 * 8 * 989.4e12))
    assert found.cost == pytest.approx(20 * found.seconds / 3600)


def test_float32_names_the_time_that_bfloat16_would_take():
    slow, fast = (gptjax.plan(gptjax.load_config("125m", {"train.dtype": t}), "v5e-8") for t in ("float32", "bfloat16"))
    assert slow.bfloat16_seconds == pytest.approx(fast.seconds) == pytest.approx(slow.seconds / 6)
    assert "train.dtype=bfloat16" in str(slow) and "train.dtype=bfloat16" not in str(fast)


@pytest.mark.parametrize(("steps", "epochs"), [(5_000, 1), (40_000, 40_000 * 512 * 1024 / 10e9)])
def test_a_run_longer_than_fineweb_repeats_it(steps, epochs):
    plan = gptjax.plan(gptjax.load_config("125m", {"train.steps": steps}), "v5e-8")
    assert plan.epochs == pytest.approx(epochs, rel=0.02)


def test_a_cpus_work_counts_muons_products():
    def dense(name):
        config = build(Config, gptjax.load_config("shakespeare_fast", {"optimizer.name": name}))
        return cpu_work(Blueprint(config), "none")["dense"]

    # Two layers, five rounds, and three products: four square matrices of 64, and two of 64 x 256.
    products = 4 * 3 * 64**3 + 2 * (2 * 64 * 64 * 256 + 64**3)
    assert dense("muon") - dense("adamw") == 2 * 5 * 2 * products


def test_a_mixture_takes_the_vocabulary_of_its_prepared_source(tmp_path):
    prepared = gptjax.prepare(gptjax.load_config("toy", {"data.tokenizer": "byte"}), tmp_path / "bytes").path
    config = gptjax.default_config()
    config.data.mixture = ["toy_sentence", prepared]
    assert gptjax.plan(config, "v5e-1").vocab_size == 256 + 1


def test_fine_tuning_takes_the_models_vocabulary_without_a_warning(tmp_path, capsys):
    stored = stored_model(CLASSIC)
    config = gptjax.default_config()
    config.train.init_from = export_model(stored, tmp_path).path
    assert gptjax.plan(config, "v5e-1").vocab_size == stored.tokenizer.vocab_size
    assert "Warning" not in capsys.readouterr().err


def test_epochs_are_exact_for_prepared_data_and_estimated_for_text(run_file, tmp_path):
    corpus, raw = gptjax.prepare(gptjax.load_config(run_file), tmp_path), plan(run_file)
    prepared = plan(run_file, {"data.source": str(tmp_path)})
    assert (prepared.epochs, prepared.epochs_exact) == (20 * 8 * 16 / corpus.train_tokens, True)
    assert (raw.epochs, raw.epochs_exact) == (pytest.approx(prepared.epochs, rel=0.01), False)


@pytest.mark.parametrize(
    ("overrides", "changed"),
    [
        ({"train.microbatch_size": 64}, {"train.microbatch_size"}),
        ({"model.d_model": 3072, "mesh.data": 8}, {"mesh.data", "mesh.fsdp", "mesh.tensor"}),
        ({"model.context_length": 65_536}, {"train.remat"}),
    ],
)
def test_the_proposal_is_the_cheapest_change_and_fits(overrides, changed):
    found = plan("gpt2", overrides)
    assert not found.fits
    assert changed <= found.proposal.keys()
    assert ("train.remat" in found.proposal) == ("train.remat" in changed)
    assert plan("gpt2", overrides | found.proposal).fits


def test_an_unset_microbatch_shrinks_until_it_fits():
    def chosen(gigabytes):
        overrides = {"model.vocab_size": 65, "train.batch_size": 96, "train.device_memory_gb": gigabytes}
        trainer = gptjax.Trainer(gptjax.load_config("shakespeare", overrides))
        assert trainer.layouts.chosen.total < gigabytes * 1e9
        return trainer.microbatch_size

    assert chosen(1.0) == 96 > chosen(0.03) > chosen(0.012)


def test_gpt3_is_refused_here_before_any_data_is_touched(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["--config=gpt3", "--config.data.source=not-looked-for"]) == 2
    assert re.search(r"needs about [\d.]+ TB .*smaller model", capsys.readouterr().err)
    assert not os.listdir(tmp_path)


def test_compile_asks_this_machines_compiler(run_file):
    found = plan(run_file, hardware=None, compile=True)
    assert found.fits
    assert found.compiled["bytes"] > 3 * found.weight_bytes["float32"]
    assert found.peak_measured


@pytest.mark.parametrize(
    ("name", "chips"), [("v4-8", 4), ("v5p-1024", 512), ("v5litepod-16", 16), ("V6E-1", 1), ("a100-40gb-8", 8)]
)
def test_hardware_names_count_as_the_vendors_do(name, chips):
    assert parse_hardware(name)[1] == chips


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--hardware=v5e-12", "nearest are v5e-16 and v5e-8"),
        ("--hardware=v5e-512", "v5e-256"),
        ("--hardware=h10", "Did you mean h100"),
        ("--mfu=40", "such as 0.4"),
        ("--parameters=big", "such as 350M"),
        ("--parameters=1k", "lower the vocabulary"),
    ],
)
def test_bad_flags(capsys, flag, message):
    assert main(["plan", "--config=gpt2", flag]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "count", "more"), [("350M", 350e6, "gelu"), ("70b", 70e9, "swiglu"), ("5e6", 5e6, "gelu")]
)
def test_sizing_prints_a_config_of_that_size(tmp_path, capsys, asked, count, more):
    prompts = '--config.train.sample_prompts=""" + 1/0'
    assert main(["plan", f"--parameters={asked}", f"--config.model.mlp={more}", prompts]) == 0
    (tmp_path / "sized.py").write_text(text := capsys.readouterr().out)
    assert main(["plan", f"--config={tmp_path / 'sized.py'}", "--hardware=v5p-128", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["parameters"] == pytest.approx(count, rel=0.02)
    assert found["tokens"] == pytest.approx(20 * count, rel=0.03)
    assert f"{found['parameters']:,} parameters" in text


def test_the_toy_learns_its_sentence(tmp_path):
    assert (
        gptjax.train(gptjax.load_config("toy"), tmp_path / "run").val_loss < 0.5 < metrics(tmp_path / "run")[0]["loss"]
    )
    model = gptjax.load(tmp_path / "run")
    model.quantize().export(tmp_path / "int8")
    for toy in (model, gptjax.load(tmp_path / "int8")):
        assert toy.parameters == 188
        assert toy.generate("while seven", 5, temperature=0).split() == ["owls", "watch", "the", "quick", "brown"]
    with pytest.raises(gptjax.Error, match="architecture=toy"):
        model.export(tmp_path / "hf", format="hf")


def test_an_accelerators_time_is_a_range_with_its_source():
    found = plan("gpt2", hardware="v6e-8")
    at_peak = found.flops / (8 * 920e12)
    assert found.seconds_range == pytest.approx((at_peak / 0.52, at_peak / 0.15))
    assert "15% to 52%" in str(found) and "ports of GPT-2" in str(found)
    assert plan("gpt2", hardware="v6e-8", mfu=0.2).seconds_range is None


def test_compiling_for_a_gpu_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr("gptjax.system.gpu_compiler.JAX_VERSION", "0.0")
    assert main(["plan", "--config=gpt2", "--hardware=h100-8", "--compile"]) == 2
    assert 'pip install ".[cuda-compile]"' in capsys.readouterr().err

"""`dtype="bfloat16"`: what it rounds, what it leaves in float32, and what it refuses."""

import dataclasses
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_models import (
    CLASSIC,
    LLAMA,
    next_log_probs,
    random_text,
    same_weights,
    small_model,
    stored_model,
    watch_temporaries,
)
from test_pretrained import GPT2, LOSSES, require_hub, wikitext_loss

import gptjax
from gptjax.inference import LanguageModel, scoring
from gptjax.main import main
from gptjax.model import Cache, Execution
from gptjax.ops import int8
from gptjax.storage.models import export_model, open_model

TEXT = random_text(30)
ROUNDING = 0.1  # Of a log-probability here. They spread over several nats, and bfloat16 keeps 8 bits.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export_model(stored_model(), tmp_path_factory.mktemp("model")).path


@pytest.fixture(scope="module")
def lm(folder):
    return gptjax.load(folder, dtype="bfloat16")


def assert_near(lm, exact):
    """Scores differ by rounding, and cached decoding chooses what float32 does, or nearly ties with it."""
    assert 1e-4 < np.abs(lm.score(TEXT) - exact.score(TEXT)).max() < ROUNDING
    tokens = lm.tokenizer.encode(TEXT[:20] + lm.generate(TEXT[:20], 12, temperature=0))
    chosen = exact.score(lm.tokenizer.decode(tokens))[19:]
    assert len(chosen) == 12 and (next_log_probs(exact, tokens)[19:-1].max(axis=-1) - chosen < ROUNDING).all()


def test_weights_are_rounded_and_results_stay_float32(lm, folder):
    for rounded, exact in zip(*map(jax.tree.leaves, (lm.params, gptjax.load(folder).params)), strict=True):
        assert (rounded.dtype, exact.dtype) == (jnp.bfloat16, jnp.float32)
        np.testing.assert_allclose(np.float32(rounded), exact, rtol=2**-8)
    logits = lm.logits([lm.tokenizer.encode(TEXT)])
    assert logits.dtype == lm.score(TEXT).dtype == np.float32
    assert (logits != logits.astype(jnp.bfloat16)).mean() > 0.9
    assert repr(lm).endswith("parameters in bfloat16>") and repr(small_model()).endswith("parameters in float32>")
    assert_near(lm, small_model())


def test_rows_too_wide_to_pack_go_through_a_bfloat16_cache(monkeypatch):
    config = dataclasses.replace(LLAMA, num_layers=1, qk_norm=True)
    exact = small_model(config).score(TEXT)
    monkeypatch.setattr(scoring, "WIDEST_PACKED", 16)
    assert 1e-4 < np.abs(LanguageModel(stored_model(config), "bfloat16").score(TEXT) - exact).max() < ROUNDING


@pytest.mark.parametrize("queries", [1, 2])
def test_attention_over_the_cache_sums_in_float32(queries):
    """In bfloat16, 256 + 1 is 256. Equal scores make the result the values' mean."""
    [cache] = Cache.empty(dataclasses.replace(CLASSIC, num_layers=1), 2, 4096, Execution("bfloat16"))
    assert cache.k_BKSE.dtype == cache.v_BKSE.dtype == jnp.bfloat16
    values = np.random.default_rng(0).uniform(1, 2, cache.v_BKSE.shape).astype(jnp.bfloat16)
    new, positions = values[:, :, -queries:].swapaxes(1, 2), np.tile(np.arange(4096 - queries, 4096), (2, 1))
    out, _ = jax.jit(Cache.attend)(cache._replace(v_BKSE=values), np.zeros_like(new), new, new, positions)
    assert out.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(out[:, -1]), np.float64(values).mean(axis=2), rtol=2**-8)


@pytest.mark.parametrize("rows", [1, 2, 200])
def test_each_int8_product_sums_bfloat16_inputs_in_float32(rows):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(rows, 64)).astype(jnp.bfloat16), np.float32(random.normal(size=(64, 8)))
    rounded = int8.quantize_matrix(w)
    np.testing.assert_allclose(jax.jit(int8.product)(x, rounded), np.float32(x) @ int8.rows(rounded).T, atol=2e-3)


@pytest.mark.slow
def test_int8_keeps_its_weights_and_computes_in_bfloat16(folder, tmp_path):
    lm = gptjax.load(folder, quantize="int8", dtype="bfloat16")
    assert_near(lm, small_model(CLASSIC, "int8"))
    lm.export(tmp_path)
    assert same_weights(open_model(tmp_path), stored_model().quantized("int8"))
    for same in (gptjax.load(tmp_path, dtype="bfloat16"), lm.quantize()):
        assert repr(same).endswith("parameters in int8, computing in bfloat16>")
        np.testing.assert_array_equal(same.score(TEXT), lm.score(TEXT))
    long = random_text(200)  # More rows than integer products take.
    assert 1e-4 < np.abs(lm.score(long) - small_model(CLASSIC, "int8").score(long)).max() < ROUNDING


def test_rounded_weights_are_neither_exported_nor_rounded_again(lm, tmp_path):
    for format in ("gptjax", "hf"):
        with pytest.raises(gptjax.Error, match=r"rounded to bfloat16.*without dtype"):
            lm.export(tmp_path / "out", format)
    assert not list(tmp_path.iterdir())
    with pytest.raises(gptjax.Error, match=r'rounded to bfloat16.*quantize="int8"'):
        lm.quantize()


def test_a_type_is_named_or_given_and_others_are_refused_before_loading(folder):
    for given in (jnp.bfloat16, jnp.dtype("bfloat16")):
        assert gptjax.load(folder, dtype=given).dtype == "bfloat16"
    with pytest.raises(gptjax.Error, match=r"'float16'.*float32, bfloat16"):
        gptjax.load("no/such/folder", dtype="float16")


@pytest.mark.slow
def test_extensions_get_bfloat16_arrays():
    seen = set()

    @gptjax.register("attention", "near")
    def near(layer, q, k, v, distance_BTS, visible_BTS):
        seen.update((layer.is_initializing(), x.dtype.name) for x in (q, k, v))
        allowed_BTS = visible_BTS & (distance_BTS >= 0) & (distance_BTS < 5)
        return jax.nn.dot_product_attention(q, k, v, mask=allowed_BTS[:, None])

    @gptjax.register("mlp", "scaled")
    def scaled(layer, x_BTD):
        scale_D = layer.weight("scale", x_BTD.shape[-1:], "norm")
        seen.update((layer.is_initializing(), x.dtype.name) for x in (x_BTD, scale_D))
        return layer.linear("down", x_BTD * scale_D, layer.config.d_model, ("mlp", "embed"))

    stored = stored_model(attention="near", mlp="scaled", num_layers=1)
    lm = LanguageModel(stored, "bfloat16")
    tokens = lm.tokenizer.encode(TEXT[:20] + lm.generate(TEXT[:20], 12, temperature=0))
    assert {name for initializing, name in seen if not initializing} == {"bfloat16"}
    exact = LanguageModel(stored).logits([tokens])[0]
    assert 1e-4 < np.abs(lm.logits([tokens])[0] - exact).max() < ROUNDING
    assert (exact[19:-1].max(axis=-1) - exact[np.arange(19, 31), tokens[20:]] < ROUNDING).all()


def test_the_command_line(lm, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gptjax.system.runtime.configure", lambda *_, **__: None)
    (tmp_path / "a.txt").write_text(TEXT)
    assert main(["eval", f"--model={folder}", "--dtype=bfloat16", f"--data={tmp_path}", "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == lm.evaluate(tmp_path).loss != small_model().evaluate(tmp_path).loss
    monkeypatch.setattr(LanguageModel, "stream", lambda self, *_, **__: iter([self.dtype]))
    assert main(["sample", f"--model={folder}", "--dtype=bfloat16", "--prompt=in "]) == 0
    assert capsys.readouterr().out == "in bfloat16\n"


@pytest.mark.slow
def test_neither_loading_nor_decoding_holds_the_float32_model(tmp_path, monkeypatch):
    """Of 4 layers, each with two matrices of 4 MiB in float32. Left to itself, XLA converts all before it starts."""
    stored = open_model(export_model(stored_model(num_layers=4, d_model=256, d_ff=4096), tmp_path).path)
    tracemalloc.start()
    try:
        lm = LanguageModel(stored, "bfloat16")
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2**21 <= peak - after < 12 * 2**20 and after < 2.1 * lm.parameters
    sizes = watch_temporaries(monkeypatch)
    lm.generate("a", 1)
    assert 0 < max(sizes) < 12 * 2**20


@pytest.mark.slow
def test_gpt2s_loss_stays_near_float32s(data_file):
    require_hub(GPT2)
    assert wikitext_loss(gptjax.load(GPT2, dtype="bfloat16"), data_file) == pytest.approx(LOSSES[GPT2], abs=0.02)

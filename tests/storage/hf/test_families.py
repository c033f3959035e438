"""Llama 3, Qwen and Mistral: their published settings, and random models against transformers, in and out."""

import json

import numpy as np
import pytest
from lenders import byte_level, write
from small_models import LLAMA, stored_model, watch_temporaries

import gptjax
from gptjax.config.model import layer_windows, rope_scaling
from gptjax.inference import LanguageModel
from gptjax.model import build_model
from gptjax.model.weights import count_parameters
from gptjax.ops.rotary import frequency_factors
from gptjax.storage.hf.config import from_hf, to_hf
from gptjax.storage.hf.tokenizer import write_hf_tokenizer
from gptjax.storage.models import export_model, open_model

FULL, SLIDING, TOLERANCE = "full_attention", "sliding_attention", 1e-4


def sizes(*numbers):
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip([*keys.split(), "max_position_embeddings"], numbers, strict=True))


def llama3(factor, original, low=1.0, high=4.0):
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
    return {"rope_type": "llama3", "factor": factor, **bands}


USUAL = {"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02, "torch_dtype": "bfloat16"}
USUAL |= {"use_cache": True, "transformers_version": "4.43.1", "bos_token_id": 1, "eos_token_id": [2, 3]}
LLAMA_3 = {"model_type": "llama", "attention_bias": False, "mlp_bias": False, "pretraining_tp": 1, "rope_theta": 5e5}
QWEN_2 = {"model_type": "qwen2", "rope_theta": 1e6, "use_sliding_window": False, "use_mrope": False}
PUBLISHED = {  # The settings, the parameters that the makers count, the rotary factor, and the window.
    "Llama-3.1-8B": (
        LLAMA_3 | sizes(128256, 4096, 14336, 32, 32, 8, 131072) | {"rope_scaling": llama3(8.0, 8192)},
        *(8_030_261_248, 8, None),
    ),
    "Llama-3.2-1B": (
        LLAMA_3
        | sizes(128256, 2048, 8192, 16, 32, 8, 131072)
        | {"rope_scaling": llama3(32.0, 8192), "head_dim": 64, "tie_word_embeddings": True},
        *(1_235_814_400, 32, None),
    ),
    "Qwen2.5-0.5B": (
        QWEN_2
        | sizes(151936, 896, 4864, 24, 14, 2, 32768)
        | {"sliding_window": 32768, "max_window_layers": 21, "tie_word_embeddings": True},
        *(494_032_768, 1, None),
    ),
    "Qwen2-7B": (
        QWEN_2 | sizes(152064, 3584, 18944, 28, 28, 4, 32768) | {"sliding_window": None, "layer_types": [FULL] * 28},
        *(7_615_616_512, 1, None),
    ),
    "Mistral-7B-v0.1": (
        {"model_type": "mistral", "rope_theta": 1e4, "sliding_window": 4096}
        | sizes(32000, 4096, 14336, 32, 32, 8, 32768),
        *(7_241_732_096, 1, 4096),
    ),
    "Mistral-Nemo": (
        {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": None, "head_dim": 128}
        | sizes(131072, 5120, 14336, 40, 32, 8, 131072),
        *(12_247_782_400, 1, None),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_in_both_spellings(name, capsys):
    older, parameters, factor, window = PUBLISHED[name]
    newer = {key: value for key, value in older.items() if not key.startswith("rope_")}
    newer["rope_parameters"] = older.get("rope_scaling", {"rope_type": "default"}) | {"rope_theta": older["rope_theta"]}
    config = from_hf(USUAL | older, name)
    assert config == from_hf(USUAL | newer, name) and not capsys.readouterr().err
    assert count_parameters(build_model(config).specs()) == parameters
    assert (config.rope_theta, config.rope_factor, {*layer_windows(config)}) == (older["rope_theta"], factor, {window})
    back = to_hf(config, None, None, older["model_type"])
    assert back["model_type"] == older["model_type"] and back.get("rope_scaling") == older.get("rope_scaling")
    assert layer_windows(from_hf(back, name)) == layer_windows(config)


def test_the_scaling_goes_by_each_pairs_wavelength():
    config, expected = from_hf(PUBLISHED["Llama-3.2-1B"][0], "it"), []
    for pair in range(32):
        wavelength = 2 * np.pi * 5e5 ** (pair / 32)
        kept = (8192 / wavelength - 1) / 3
        expected.append(1 if wavelength < 2048 else 32 if wavelength > 8192 else 1 / (kept + (1 - kept) / 32))
    assert len(set(expected)) == 5
    np.testing.assert_allclose(frequency_factors(config), expected, rtol=1e-6)
    assert frequency_factors(LLAMA) is rope_scaling(LLAMA) is None


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("Qwen2-7B", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_scaling=.*yarn"),
        ("Qwen2-7B", {"use_mrope": True}, "use_mrope"),
        ("Qwen2-7B", {"layer_types": [SLIDING] * 28}, "layer_types=.* there is no window"),
        ("Qwen2.5-0.5B", {"use_sliding_window": True, "max_window_layers": "2"}, "max_window_layers"),
        ("Mistral-7B-v0.1", {"layer_types": [SLIDING]}, "each of 32 layers"),
        ("Mistral-7B-v0.1", {"sliding_window": "wide"}, "sliding_window"),
        ("Llama-3.1-8B", {"rope_scaling": llama3(8.0, 8192, low=4.0)}, "must be below"),
        ("Llama-3.1-8B", {"rope_scaling": llama3(8.0, 8192) | {"mscale": 2}}, "mscale"),
    ],
)
def test_what_we_would_misread_is_refused(name, changes, message):
    with pytest.raises(gptjax.Error, match=message):
        from_hf(PUBLISHED[name][0] | changes, name)


def folder_of(path, kind, **changes):
    """One of our models under the name of a family that has the same weights."""
    export_model(stored_model(LLAMA, d_model=32, **changes), path, "hf")
    settings = json.loads((path / "config.json").read_text()) | {"model_type": kind, "sliding_window": None}
    return write(path, {"config.json": settings})


@pytest.mark.one_version
def test_a_family_lasts_through_a_run_and_our_own_format(train, tmp_path):
    """No switch tells this Mistral from a Llama."""
    train(tmp_path / "run", train__init_from=str(folder_of(tmp_path / "in", "mistral")), train__steps=1)
    export_model(open_model(tmp_path / "run"), tmp_path / "ours")
    export_model(open_model(tmp_path / "ours"), tmp_path / "out", "hf")
    settings = json.loads((tmp_path / "out/config.json").read_text())
    assert (settings["model_type"], settings["sliding_window"]) == ("mistral", None)


def test_our_own_model_is_never_called_qwen2(tmp_path):
    """Under that name, transformers would read its tokenizer by Qwen's rules."""
    assert to_hf(stored_model(LLAMA, qkv_bias=True).config, None, None)["model_type"] == "llama"
    with pytest.raises(gptjax.Error, match=r"model.qkv_bias=True and model.sliding_window=5"):
        export_model(stored_model(LLAMA, qkv_bias=True, sliding_window=5), tmp_path, "hf")


def test_qwens_merges_are_not_read_by_gpt2s_rules(tmp_path):
    (folder_of(tmp_path, "qwen2") / "tokenizer.json").unlink()
    byte_level(["<|endoftext|>"]).save_model(str(tmp_path))
    with pytest.raises(gptjax.Error, match=r"no tokenizer\.json"):
        open_model(tmp_path)
    for kind, settings in (("qwen3", {}), ("llama", {"tokenizer_class": "Qwen2Tokenizer"})):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        with pytest.raises(gptjax.Error, match=r"no tokenizer\.json"):
            gptjax.data.load_tokenizer(tmp_path)


def test_a_long_context_costs_nothing_until_it_is_used(monkeypatch):
    context, temporaries = 2**24, watch_temporaries(monkeypatch)
    lm = LanguageModel(stored_model(LLAMA, d_model=32, num_layers=1, context_length=context, rope_factor=8.0))
    lm.generate("ab", 2), lm.score("abc")
    assert temporaries and max(temporaries) < context


# The settings of a random model, and other values of them, each of which must move the logits.
RANDOM = [
    (
        "llama",
        {"rope_scaling": llama3(8.0, 32, 0.5, 3.0), "head_dim": 16, "tie_word_embeddings": True},
        [{"rope_scaling": llama3(*each)} for each in [(6.0, 32, 0.5, 3.0), (8.0, 36, 0.5, 3.0)]]
        + [{"rope_scaling": llama3(8.0, 32, *bands)} for bands in [(0.7, 3.0), (0.5, 4.0)]],
    ),
    (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2, "tie_word_embeddings": True},
        [{"use_sliding_window": False}, {"sliding_window": 8}, {"max_window_layers": 1}],
    ),
    (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 7, "layer_types": [SLIDING, FULL, FULL], "head_dim": 16},
        [{"sliding_window": 6}, {"layer_types": [FULL, SLIDING, FULL]}],
    ),
    ("mistral", {"sliding_window": 7, "head_dim": 16}, [{"sliding_window": 8}, {"sliding_window": None}]),
    ("mistral", {"sliding_window": None, "head_dim": 8}, [{"sliding_window": 7}]),
    (
        "ministral",
        {"sliding_window": 7, "layer_types": [FULL, SLIDING, SLIDING], "head_dim": 8},
        [{"layer_types": [SLIDING] * 3}],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind, settings, others", RANDOM, ids=[case[0] for case in RANDOM])
def test_a_random_model_in_and_out(tmp_path, kind, settings, others):
    """Its 80 tokens go past the window and the original context, and its table has three rows of padding."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = sizes(32, 32, 48, 3, 4, 2, 128) | {"rope_theta": 200.0, "rms_norm_eps": 0.01} | settings
    settings |= {"model_type": kind, "bos_token_id": None, "eos_token_id": None}
    tokens = np.random.default_rng(0).integers(29, size=(2, 80))

    def load_there(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()) and model.config.model_type == kind, report
        return model

    def logits_of(model):
        return model(torch.tensor(tokens)).logits.detach().numpy()[..., :29]

    torch.manual_seed(0)
    folder = write(tmp_path / "in", {"config.json": settings})
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    for weight in theirs.parameters():  # Biases and the norms' scales too.
        weight.data += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained(folder)
    write_hf_tokenizer(stored_model().tokenizer, folder, 128, None)
    expected, lm = logits_of(theirs), gptjax.load(folder)
    np.testing.assert_allclose(lm.logits(tokens), expected, atol=TOLERANCE, rtol=0)

    options = {"max_new_tokens": 50, "do_sample": False, "suppress_tokens": [29, 30, 31]}
    greedy = theirs.generate(torch.tensor(tokens[:1, :20]), **options)[0, 20:].tolist()
    assert len(set(greedy)) > 2
    assert lm.generate(lm.tokenizer.decode(tokens[0, :20]), 50, temperature=0) == lm.tokenizer.decode(greedy)

    back = load_there(lm.export(tmp_path / "out", format="hf").path)
    np.testing.assert_allclose(logits_of(back), expected, atol=TOLERANCE, rtol=0)

    assert open_model(write(folder, {"config.json": settings})).config == lm.config  # The older spelling.
    for other in [*others, {"rope_theta": 250.0}, {"rms_norm_eps": 0.02}]:
        changed = load_there(write(folder, {"config.json": settings | other}))
        assert np.abs(logits_of(changed) - expected).max() > 50 * TOLERANCE, other

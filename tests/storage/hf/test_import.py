"""Reading Hugging Face folders as they are found, and refusing those that we would misread."""

import json
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from small_models import CLASSIC, LLAMA, same_weights, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import ByteTokenizer, CharTokenizer
from gptjax.storage.hf.tokenizer import write_hf_tokenizer
from gptjax.storage.models import export_model, open_model
from gptjax.storage.run.workdir import Workdir


def write(folder, config=CLASSIC, tensors=lambda tensors: tensors, **settings):
    """A folder for transformers, with these changes to its tensors and its config.json."""
    model = stored_model(config, qkv_bias=config is CLASSIC)
    export_model(model, folder, "hf")
    save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return model


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_any_float_type(tmp_path, dtype):
    model = write(tmp_path, LLAMA, lambda tensors: {name: x.astype(dtype) for name, x in tensors.items()})
    found = open_model(tmp_path).read("mlp.up.kernel", 1)
    assert found.dtype == np.float32 and np.array_equal(found, np.float32(model.read("mlp.up.kernel", 1).astype(dtype)))


def test_old_files_with_bare_names_a_mask_and_a_copy_of_the_tied_head(tmp_path):
    def old(tensors):
        bare = {name.removeprefix("transformer."): x for name, x in tensors.items()}
        return bare | {"h.0.attn.bias": np.ones((1, 1, 80, 80), bool), "lm_head.weight": bare["wte.weight"]}

    model = write(tmp_path, tensors=old)
    assert same_weights(open_model(tmp_path), model)


def test_the_padding_of_a_vocabulary_is_left_behind(tmp_path):
    def pad(tensors):
        return {name: np.pad(x, ((0, 3), (0, 0))) if len(x) == 29 else x for name, x in tensors.items()}

    model = write(tmp_path, LLAMA, pad, vocab_size=32)
    assert same_weights(open_model(tmp_path), model) and open_model(tmp_path).config.vocab_size == 29


@pytest.mark.parametrize(
    "config, settings, key, value",
    [
        (CLASSIC, {"activation_function": "gelu"}, "mlp", "gelu_exact"),
        (CLASSIC, {"activation_function": "gelu_pytorch_tanh"}, "mlp", "gelu"),
        (CLASSIC, {"layer_norm_epsilon": 0.01}, "norm_eps", 0.01),
        (CLASSIC, {"num_attention_heads": 2}, "num_heads", 2),
        (LLAMA, {"rope_parameters": {"rope_type": "default", "rope_theta": 77}}, "rope_theta", 77),
    ],
)
def test_settings_come_from_the_file(tmp_path, config, settings, key, value):
    write(tmp_path, config, **settings)
    assert getattr(open_model(tmp_path).config, key) == value


@pytest.mark.parametrize(
    "config, key, value",
    [
        (CLASSIC, "model_type", "t5"),
        (CLASSIC, "scale_attn_by_inverse_layer_idx", True),
        (CLASSIC, "scale_attn_weights", False),
        (CLASSIC, "add_cross_attention", True),
        (CLASSIC, "activation_function", "relu"),
        (LLAMA, "hidden_act", "gelu"),
        (LLAMA, "rope_scaling", {"type": "linear", "factor": 2.0}),
        (LLAMA, "rope_parameters", {"rope_type": "llama3", "factor": 8.0}),
        (LLAMA, "partial_rotary_factor", 0.5),
        (LLAMA, "sliding_window", 16),
        (LLAMA, "layer_types", ["sliding_attention"] * 2),
        (LLAMA, "quantization_config", {"bits": 4}),
        (LLAMA, "auto_map", {"AutoModel": "custom.Model"}),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, config, key, value):
    write(tmp_path, config, **{key: value})
    with pytest.raises(gptjax.Error, match=key):
        gptjax.load(tmp_path)


def test_a_setting_that_transformers_ignores_too_is_named(tmp_path, capsys):
    write(tmp_path, LLAMA, unheard_of=3)
    open_model(tmp_path)
    assert "unheard_of=3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change, message",
    [
        ({"transformer.h.1.ln_2.bias": None}, "lacks the tensor transformer.h.1.ln_2.bias"),
        ({"transformer.ln_f.bias": np.zeros(5, "f")}, r"shape \(5,\)"),
        ({"transformer.ln_f.bias": np.zeros(128, "int8")}, "type I8"),
        ({"score.weight": np.zeros(5, "f")}, "score.weight"),
        ({"lm_head.weight": np.zeros((29, 128), "f")}, "differs"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, change, message):
    write(tmp_path, tensors=lambda tensors: {name: x for name, x in (tensors | change).items() if x is not None})
    with pytest.raises(gptjax.Error, match=message):
        gptjax.load(tmp_path)


@pytest.mark.parametrize("size", [0, 100, -1])
def test_a_truncated_file(tmp_path, size):
    write(tmp_path)
    os.truncate(tmp_path / "model.safetensors", size % (tmp_path / "model.safetensors").stat().st_size)
    with pytest.raises(gptjax.Error, match="truncated"):
        gptjax.load(tmp_path)


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), CharTokenizer("abc", False)])
def test_another_models_tokenizer(tmp_path, tokenizer):
    write(tmp_path)
    write_hf_tokenizer(tokenizer, tmp_path, 80, None)
    with pytest.raises(gptjax.Error, match=f"has {tokenizer.vocab_size} tokens, but the model has 29"):
        gptjax.load(tmp_path)


def test_a_folder_of_pickles(tmp_path):
    write(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(gptjax.Error, match=r"only pickled weights \(pytorch_model.bin\)"):
        gptjax.load(tmp_path)


@pytest.mark.parametrize("files, message", [({"a": "../b.safetensors"}, "beside it"), ({"a": "b"}, "lacks the file b")])
def test_an_index_that_leads_nowhere(tmp_path, files, message):
    write(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(gptjax.Error, match=message):
        gptjax.load(tmp_path)


@pytest.mark.one_version
def test_fine_tuning_takes_the_shape_the_tokenizer_and_the_weights(train, tmp_path):
    model = write(tmp_path / "hf", LLAMA)
    train(tmp_path / "run", train__init_from=str(tmp_path / "hf"), train__steps=1, optimizer__learning_rate=1e-6)
    tuned = open_model(tmp_path / "run")
    assert Workdir(tmp_path / "run").read_config().model.mlp == "swiglu" and tuned.tokenizer.encode("é") == [28]
    for layer in model.parts:
        for name in model.specs(layer):
            np.testing.assert_allclose(tuned.read(name, layer), model.read(name, layer), atol=1e-5)

"""What a GGUF file holds, what is refused, and what a failed export leaves behind."""

import dataclasses
import json
import os
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
from lenders import byte_level, chat_files, latin, with_weights, write
from runs import snapshot
from small_models import CLASSIC, LLAMA, stored_model

import gptjax
from gptjax.config import ModelConfig, build
from gptjax.data import load_tokenizer
from gptjax.data.tokenizers.kinds import SentencePieceTokenizer, WordTokenizer
from gptjax.main import main
from gptjax.storage.gguf.config import architecture_of
from gptjax.storage.models import export_model, open_model
from gptjax.system.files import as_path

QWEN3 = dataclasses.replace(LLAMA, qk_norm=True)


def exported(model, path, quantize=None):
    """The file's settings and tensors."""
    reader = gguf.GGUFReader(export_model(model, path, "gguf", quantize).path)
    return {key: field.contents() for key, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


def with_weight(model, value):
    def read(name, layer):
        weight = model.read(name, layer)
        weight.flat[7] = value if (name, layer) == ("mlp.up.kernel", 1) else weight.flat[7]
        return weight

    return dataclasses.replace(model, read=read)


def test_int8_is_rounded_once_and_only_in_whole_blocks(tmp_path):
    model = stored_model(LLAMA)
    _, tensors = exported(model, tmp_path / "a.gguf", "int8")
    up, down, norm = (tensors[f"blk.1.ffn_{name}.weight"] for name in ("up", "down", "norm"))
    assert [tensor.tensor_type.name for tensor in (up, down, norm)] == ["Q8_0", "F16", "F32"]
    blocks = model.read("mlp.up.kernel", 1).T.reshape(-1, 32)
    errors = gguf.dequantize(up.data, up.tensor_type).reshape(-1, 32) - blocks
    assert (np.abs(errors) <= np.abs(blocks).max(axis=1, keepdims=True) * (0.5 / 127 + 2**-11)).all()
    assert np.array_equal(down.data, np.float16(model.read("mlp.down.kernel", 1).T))
    assert np.array_equal(norm.data, model.read("mlp_norm.scale", 1))
    with pytest.raises(gptjax.Error, match="rounded to int8 already"):
        export_model(model.quantized("int8"), tmp_path / "b.gguf", "gguf")


@pytest.mark.parametrize(
    "value, quantize, message",
    [(-7e4, None, "F16 ends at 65,504"), (1e7, "int8", "Q8_0 ends at"), (np.nan, "int8", "NaN"), (np.inf, None, "NaN")],
)
def test_a_weight_beyond_the_format_is_refused(tmp_path, value, quantize, message):
    with pytest.raises(gptjax.Error, match=f"blk.1.ffn_up.weight .*{message}"):
        export_model(with_weight(stored_model(), value), tmp_path / "a.gguf", "gguf", quantize)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "changes, kind",
    [
        ({}, "llama"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qkv_bias": True, "mlp_bias": True}, "llama"),
        ({"qkv_bias": True, "attention_out_bias": True}, "llama"),
        ({"qkv_bias": True, "rope_factor": 8.0}, "llama"),
        ({"qkv_bias": True, "head_dim": 8}, "llama"),
    ],
)
def test_qwen2_is_only_for_what_it_computes(changes, kind):
    assert architecture_of(dataclasses.replace(LLAMA, **changes)) == kind


@pytest.mark.parametrize(
    "config, key, value",
    [
        *((CLASSIC, *change) for change in {"mlp": "gelu_exact", "norm": "rmsnorm", "head_dim": 8}.items()),
        *((CLASSIC, key, True) for key in ("qk_norm", "embedding_norm")),
        (LLAMA, "head_bias", True),
        *((LLAMA, *change) for change in {"mlp": "gelu", "norm": "layernorm", "logit_cap": 15.0}.items()),
        *((QWEN3, *change) for change in {"mlp_bias": True, "attention_out_bias": True, "rope_factor": 8.0}.items()),
        (dataclasses.replace(LLAMA, mlp="relu2"), "mlp_bias", True),
        (dataclasses.replace(CLASSIC, num_layers=1, tie_embeddings=False), "architecture", "toy"),
    ],
)
def test_a_switch_that_llama_cpp_lacks_is_refused_by_name(tmp_path, config, key, value):
    with pytest.raises(gptjax.Error, match=f"of model.{key}={value} in .* with --config.model.{key}=[^ ]+$"):
        export_model(stored_model(config, **{key: value}), tmp_path / "a.gguf", "gguf")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name, kind", [("tiny", "qwen3"), ("125m", "gpt2"), ("gpt2", "gpt2"), ("shakespeare", "gpt2")])
def test_shipped_configs_that_export(name, kind):
    assert architecture_of(build(ModelConfig, gptjax.load_config(name).model.to_dict(), "model.")) == kind


def test_the_context_ends_where_a_window_would_matter(tmp_path, capsys):
    settings, tensors = exported(stored_model(sliding_window=24, window_pattern="LS"), tmp_path / "a.gguf")
    assert settings["gpt2.context_length"] == len(tensors["position_embd.weight"].data) == 24
    assert "model.sliding_window=24" in capsys.readouterr().err


def test_tokenizers_that_llama_cpp_lacks_are_refused(tmp_path):
    def borrowed(specials=("</s>",), **parts):
        library = byte_level(list(specials))
        for name, part in parts.items():
            setattr(library, name, part)
        return load_tokenizer(write(tmp_path / "lender", {"tokenizer.json": library.to_str()}))

    for tokenizer, message in [
        (WordTokenizer(["a", "b"], unk=True, eos=True), "data.tokenizer=word"),
        (SentencePieceTokenizer(latin(), "unigram"), "data.tokenizer=unigram"),
        (borrowed(pre_tokenizer=tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)), "its pre-tokenizer"),
        (borrowed(normalizer=tokenizers.normalizers.Lowercase()), "does not normalize"),
        (borrowed(specials=["<cls>"]), "data.end_token"),
    ]:
        with pytest.raises(gptjax.Error, match=message):
            export_model(stored_model(LLAMA, tokenizer), tmp_path / "a.gguf", "gguf")
    assert os.listdir(tmp_path) == ["lender"]


def test_the_special_tokens_and_the_template(tmp_path):
    files = chat_files()
    settings, _ = exported(open_model(with_weights(tmp_path / "chat", files)), tmp_path / "a.gguf")
    ids = [settings[f"tokenizer.ggml.{name}_token_id"] for name in ("padding", "bos", "eos", "eot")]
    assert ids == [0, 1, 2, 3] and settings["tokenizer.ggml.add_bos_token"]
    assert settings["tokenizer.chat_template"] == files["chat_template.jinja"]


def test_it_is_written_a_tensor_at_a_time_and_appears_only_whole(tmp_path):
    model, sizes = stored_model(LLAMA), []

    def read(name, layer):
        (partial,) = tmp_path.iterdir()
        assert partial.name != "a.gguf"
        sizes.append(partial.stat().st_size)
        if layer == 1:
            raise KeyboardInterrupt
        return model.read(name, layer)

    with pytest.raises(KeyboardInterrupt):
        export_model(dataclasses.replace(model, read=read), tmp_path / "a.gguf", "gguf")
    assert len(set(sizes)) > 9 and not os.listdir(tmp_path)


def test_nothing_is_overwritten(tmp_path):
    model = stored_model()

    def read(name, layer):
        (tmp_path / "a.gguf").write_text("mine")
        return model.read(name, layer)

    for each, out in ((dataclasses.replace(model, read=read), "a.gguf"), (model, "a.gguf"), (model, ".")):
        with pytest.raises(gptjax.Error, match="overwrites nothing"):
            export_model(each, tmp_path / out, "gguf")
    with pytest.raises(gptjax.Error, match="names a folder"):
        export_model(model, f"{tmp_path}/new/", "gguf")
    assert snapshot(tmp_path) == {tmp_path / "a.gguf": b"mine"}


def test_a_bucket(bucket, tmp_path, monkeypatch):
    model, out = stored_model(), f"{bucket}/a.gguf"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shutil, "copyfileobj", lambda source, copy, _: copy.write(source.read(9)) / 0)
        export_model(model, out, "gguf")
    assert not as_path(out).exists()
    there, here = (as_path(export_model(model, path, "gguf").path) for path in (out, tmp_path / "a.gguf"))
    assert there.read_bytes() == here.read_bytes()
    with pytest.raises(gptjax.Error, match="overwrites nothing"):
        export_model(model, out, "gguf")


def test_the_command(unbroken, tmp_path, capsys):
    flags, out = ["export", f"--model={unbroken}", "--format=gguf"], tmp_path / "new/my model.gguf"
    assert main([*flags, f"--out={out}"]) == 0
    assert f"llama-completion -m '{out}' -p t -n 8" in capsys.readouterr().err
    assert main([*flags, f"--out={tmp_path}/b.gguf", "--quantize=int8", "--json"]) == 0
    size = json.loads(capsys.readouterr().out)["bytes"]
    assert gptjax.load(unbroken).export(tmp_path / "c.gguf", format="gguf").bytes == out.stat().st_size
    assert (tmp_path / "c.gguf").read_bytes() == out.read_bytes()
    assert size == (tmp_path / "b.gguf").stat().st_size < out.stat().st_size

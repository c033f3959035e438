"""Exports in both formats: what they hold, and what they leave behind when they fail."""

import contextlib
import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest
import requests
from damage import NAMES, each_harm, flip
from runs import snapshot
from safetensors.numpy import load_file, save_file
from small_models import CLASSIC, LETTERS, LLAMA, same_weights, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import CharTokenizer
from gptjax.storage.hf import weights as huggingface
from gptjax.storage.models import export_model, open_model
from gptjax.system.errors import Outage
from gptjax.system.files import as_path


def test_the_native_format(tmp_path):
    model = stored_model(LLAMA, start_id=3, head_bias=True, qk_norm=True)
    export_model(model, tmp_path / "a")
    names = ["config.json", "embeddings.safetensors", "layer_000.safetensors", "layer_001.safetensors", "tokenizer"]
    assert sorted(os.listdir(tmp_path / "a")) == names and os.listdir(tmp_path) == ["a"]
    kernel = load_file(tmp_path / "a/layer_001.safetensors")["mlp.up.kernel"]
    assert np.array_equal(kernel, model.read("mlp.up.kernel", 1))
    again = open_model(tmp_path / "a")
    assert same_weights(again, model) and (again.config, again.start_id) == (model.config, 3)
    assert len({path.stat().st_mode for path in (tmp_path / "a").glob("*.*")}) == 1


def test_a_native_export_is_written_a_layer_at_a_time(tmp_path):
    model = stored_model()

    def read(name, layer):
        assert len(list(tmp_path.rglob("*.safetensors"))) == model.parts.index(layer)
        return model.read(name, layer)

    export_model(dataclasses.replace(model, read=read), tmp_path / "a")


@pytest.mark.parametrize("format", ["gptjax", "hf"])
def test_a_tied_embedding_is_written_once(tmp_path, format):
    export_model(stored_model(), tmp_path, format)
    assert [x.shape for path in tmp_path.glob("*.safetensors") for x in load_file(path).values()].count((29, 128)) == 1


@pytest.mark.parametrize(
    "model",
    [
        stored_model(qkv_bias=True, mlp="gelu_exact", norm_eps=1e-3, tie_embeddings=False),
        stored_model(LLAMA, rope_theta=500.0, norm_eps=1e-4, start_id=4),
        stored_model(LLAMA, qk_norm=True, head_dim=16),
        stored_model(LLAMA, mlp="relu2"),
    ],
    ids=["gpt2", "llama", "qwen3", "arcee"],
)
def test_the_hf_format_reads_back_in_shards(tmp_path, monkeypatch, model):
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 100_000)
    export_model(model, tmp_path, "hf")
    again = open_model(tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) == 3 and same_weights(again, model)
    for key in ("mlp", "norm_eps", "rope_theta", "qk_norm", "kv_heads", "head_width"):
        assert getattr(again.config, key) == getattr(model.config, key)
    assert again.start_id == model.start_id


@pytest.mark.parametrize(
    "config, key, value",
    [
        (CLASSIC, "head_bias", True),
        (CLASSIC, "norm", "rmsnorm"),
        (CLASSIC, "qk_norm", True),
        (CLASSIC, "mlp", "swiglu"),
        (CLASSIC, "num_kv_heads", 2),
        (CLASSIC, "head_dim", 8),
        (LLAMA, "norm", "layernorm"),
        (dataclasses.replace(LLAMA, mlp="relu2"), "qk_norm", True),
        (dataclasses.replace(LLAMA, qk_norm=True), "mlp_bias", True),
    ],
)
def test_a_mix_that_transformers_lacks_is_refused_by_name(tmp_path, config, key, value):
    with pytest.raises(gptjax.Error, match=f"model.{key}={value}"):
        export_model(stored_model(config, **{key: value}), tmp_path / "new/a", "hf")
    assert not snapshot(tmp_path) and not (tmp_path / "new/a").exists()


def test_int8_is_not_for_transformers(tmp_path):
    with pytest.raises(gptjax.Error, match="int8"):
        export_model(stored_model().quantized("int8"), tmp_path, "hf")


@pytest.mark.parametrize("out", ["notes.txt", "."])
def test_nothing_is_overwritten(tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(gptjax.Error, match="overwrites nothing"):
        export_model(stored_model(), tmp_path / out)
    assert snapshot(tmp_path) == {tmp_path / "notes.txt": b"mine"}


@pytest.mark.parametrize("format", ["gptjax", "hf"])
def test_an_interrupted_export_leaves_nothing(tmp_path, format):
    model = stored_model()

    def read(name, layer):
        if layer == 1:
            assert not (tmp_path / "a").exists()
            raise KeyboardInterrupt
        return model.read(name, layer)

    with pytest.raises(KeyboardInterrupt):
        export_model(dataclasses.replace(model, read=read), tmp_path / "a", format)
    assert not os.listdir(tmp_path)


def test_an_export_into_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_model(stored_model(), ".")
    assert len(os.listdir()) == 5 and same_weights(open_model("."), stored_model())


@pytest.mark.parametrize("format", ["gptjax", "hf"])
def test_a_bucket(bucket, monkeypatch, format):
    model, copy = stored_model(LLAMA), shutil.copyfileobj
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shutil, "copyfileobj", lambda a, *rest: 1 / 0 if a.name.endswith(".json") else copy(a, *rest))
        export_model(model, f"{bucket}/a", format)
    assert not as_path(f"{bucket}/a").exists()
    assert same_weights(open_model(export_model(model, f"{bucket}/a", format).path), model)


def test_a_run_exports_the_checkpoint_that_is_asked_for(unbroken, tmp_path):
    export_model(open_model(unbroken, 20), tmp_path)
    assert same_weights(open_model(tmp_path), open_model(unbroken))
    with pytest.raises(gptjax.Error, match="no checkpoint 7"):
        gptjax.load(unbroken, checkpoint=7)


def edit(folder, **settings):
    """On purpose, and so without the checksum unless one is given."""
    stored = json.loads((folder / "config.json").read_text())
    del stored["checksum"]
    (folder / "config.json").write_text(json.dumps(stored | settings))


def drop_tensor(path):
    save_file({name: x for name, x in load_file(path).items() if name != "mlp.up.bias"}, path)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda f: os.truncate(f / "layer_001.safetensors", 9000), "layer_001.safetensors .* truncated"),
        (lambda f: (f / "layer_001.safetensors").unlink(), "lacks the file layer_001"),
        (lambda f: drop_tensor(f / "layer_000.safetensors"), "lacks the tensor mlp.up.bias"),
        (lambda f: CharTokenizer(LETTERS[::-1], False).save(f / "tokenizer"), "not the one"),
        (lambda f: edit(f, format_version=99), "Upgrade gptjax"),
        (lambda f: edit(f, quantization="int4"), "int4"),
        (lambda f: edit(f, quantization="int8"), "lacks the tensor"),
        (lambda f: edit(f, model={"softcap": 3}), "softcap"),
        (lambda f: edit(f, start_id=29), "start_id=29"),
        (lambda f: edit(f, start_id=3, checksum="0"), 'on purpose, delete its key "checksum"'),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, damage, message):
    export_model(stored_model(), tmp_path)
    damage(tmp_path)
    with pytest.raises(gptjax.Error, match=message):
        gptjax.load(tmp_path)


@pytest.mark.one_version
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_harm_to_any_file_of_an_export_is_noticed_or_changes_nothing(tmp_path, quantization):
    def content():
        model = open_model(tmp_path)
        weights = [jax.tree.leaves(model.read(name, layer)) for layer in model.parts for name in model.specs(layer)]
        return model.config, model.start_id, model.tokenizer.encode(LETTERS), [x.tobytes() for w in weights for x in w]

    export_model(stored_model(num_layers=1).quantized(quantization), tmp_path)
    sound = content()
    for harm in each_harm(tmp_path, flips=8):
        with contextlib.suppress(gptjax.Error):
            assert content() == sound, harm


@pytest.mark.one_version
@pytest.mark.parametrize("name", ["config.json", "tokenizer/gptjax_tokenizer.json"])
def test_a_flipped_bit_in_any_key_of_an_export_is_refused(tmp_path, name):
    export_model(stored_model(num_layers=1), tmp_path)
    text = (tmp_path / name).read_text()
    for key in json.loads(text):
        flip(tmp_path / name, at := text.index(f'\n  "{key}"') + 5)
        with pytest.raises(gptjax.Error):
            open_model(tmp_path)
        flip(tmp_path / name, at)


@pytest.mark.one_version
def test_any_name_serves_for_an_export(tmp_path, bucket):
    model = stored_model(num_layers=1)
    for folder in (tmp_path / "\udcff", bucket):
        assert same_weights(open_model(export_model(model, f"{folder}/{''.join(NAMES)}").path), model)


@pytest.mark.one_version
def test_an_editors_backup_is_a_file_and_a_buckets_folder_marker_is_none(tmp_path, bucket, gcs_server):
    (tmp_path / "notes~").write_text("mine")
    with pytest.raises(gptjax.Error, match="overwrites nothing"):
        export_model(stored_model(), tmp_path)
    requests.post(f"{gcs_server.url}/upload/storage/v1/b/{bucket[5:]}/o?uploadType=media&name=a/").raise_for_status()
    assert same_weights(open_model(export_model(stored_model(), f"{bucket}/a").path), stored_model())


@pytest.mark.one_version
def test_a_bucket_that_fails_under_an_open_model_is_an_outage(bucket, gcs_server, monkeypatch):
    model = open_model(export_model(stored_model(num_layers=1), f"{bucket}/a").path)
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)
    gcs_server.meddlers[bucket[5:]] = lambda *_: (503, "No.")
    with pytest.raises(Outage):
        model.read_layers()

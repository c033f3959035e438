"""Our exports in transformers, and its own saved models here: the same ids and logits."""

import dataclasses
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest
from lenders import added_files, chat_files, with_weights, write
from small_models import CLASSIC, LLAMA, stored_model

import gptjax
from gptjax.data import load_tokenizer
from gptjax.inference import LanguageModel
from gptjax.storage.hf.tokenizer import write_hf_tokenizer
from gptjax.storage.models import export_model, open_model

pytestmark = pytest.mark.slow
AWKWARD = [
    *("", " ", " leading", "trailing  ", "a\tb\n\n\n  c\r\n", "² ħ ﬁ Ａ 🙂 日本語", "a\u2581b \u2581", "x \u2028 y"),
    *("<|endoftext|>", "a</s>b<unk><s>", "<0x41>", "don 't . , ?"),
]
CORPUS = Path(textwrap.__file__).read_text() + Path(os.__file__).read_text()
PASSAGES = [CORPUS[at : at + 300] for at in range(0, len(CORPUS), 300)]
NANOCHAT = {"norm_scale": False, "embedding_norm": True, "qk_norm": True, "mlp": "relu2"}
LLAMA_SWITCHES = {"norm": "rmsnorm", "positions": "rope", "mlp": "swiglu", "num_kv_heads": 2}


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def assert_same_logits(lm, theirs):
    import torch

    tokens = np.random.default_rng(0).integers(lm.config.vocab_size, size=(2, min(lm.config.context_length, 80)))
    with torch.no_grad():
        np.testing.assert_allclose(lm.logits(tokens), theirs(torch.tensor(tokens)).logits, atol=1e-4, rtol=0)


def load_there(transformers, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "config, changes, architecture",
    [
        (CLASSIC, {"qkv_bias": True}, "gpt2"),
        (CLASSIC, {"mlp": "gelu_exact", "norm_eps": 0.01, "tie_embeddings": False, "dropout": 0.1}, "gpt2"),
        (CLASSIC, {"mlp": "relu2", "norm_bias": False, "mlp_bias": False, "attention_out_bias": False}, "gpt2"),
        (LLAMA, {"rope_theta": 50.0, "norm_eps": 0.01}, "llama"),
        (LLAMA, {"attention_out_bias": True, "mlp_bias": True, "num_kv_heads": 1, "tie_embeddings": True}, "llama"),
        (LLAMA, {"qk_norm": True, "head_dim": 16, "qkv_bias": True}, "qwen3"),
        (LLAMA, {"mlp": "relu2"}, "arcee"),
        (LLAMA, {"mlp": "gelu", "mlp_bias": True}, "arcee"),
        (LLAMA, NANOCHAT | {"logit_cap": 1.5}, "nanochat"),
        (LLAMA, NANOCHAT | {"qkv_bias": True, "head_dim": 64, "mup_base_width": 32}, "nanochat"),
        (CLASSIC, {"qkv_bias": True, "mup_base_width": 32}, "gpt2"),
        (LLAMA, {"qk_norm": True, "mup_base_width": 48}, "qwen3"),
        (LLAMA, {"sliding_window": 5, "rope_factor": 4.0, "rope_original_context": 40}, "mistral"),
        (LLAMA, {"sliding_window": 5, "window_pattern": "SL"}, "ministral"),
    ],
)
def test_each_switch_exports(transformers, tmp_path, config, changes, architecture):
    lm = LanguageModel(stored_model(config, **changes))
    theirs, _ = load_there(transformers, lm.export(tmp_path, format="hf").path)
    assert theirs.config.model_type == architecture
    assert_same_logits(lm, theirs)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "arcee", "nanochat"])
def test_their_own_saved_models_import(transformers, tmp_path, architecture):
    """With their defaults, in bfloat16 shards."""
    import torch

    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 40}
    shape |= {} if architecture == "gpt2" else {"intermediate_size": 48, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, vocab_size=29, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    write_hf_tokenizer(stored_model().tokenizer, tmp_path, 40, None)
    assert (tmp_path / "model.safetensors.index.json").exists()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_logits(gptjax.load(tmp_path), theirs)


@pytest.mark.parametrize("kind, switches", [("bpe", {}), ("char", LLAMA_SWITCHES)])
def test_a_model_trained_here(transformers, train, tmp_path, kind, switches):
    (tmp_path / "a.txt").write_text(CORPUS)
    options = {f"model__{key}": value for key, value in switches.items()}
    train(tmp_path / "run", data__source=str(tmp_path / "a.txt"), data__tokenizer=kind, data__vocab_size=600, **options)
    lm = gptjax.load(tmp_path / "run")
    theirs, tokenizer = load_there(transformers, lm.export(tmp_path / "hf", format="hf").path)
    assert_same_logits(lm, theirs)
    ids = theirs.generate(**tokenizer("def ", return_tensors="pt"), max_new_tokens=10, do_sample=False)[0]
    assert tokenizer.decode(ids) == "def " + lm.generate("def ", 10, temperature=0)


@pytest.mark.parametrize("kind", ["char", "byte", "word", "bpe", "unigram"])
def test_our_tokenizers(transformers, tmp_path, kind):
    for number, text in enumerate([CORPUS, "".join(AWKWARD) if kind == "char" else "the end"]):
        (tmp_path / f"{number}.txt").write_text(text, newline="")
    config = gptjax.default_config()
    config.data.update(source=f"{tmp_path}/*.txt", val_source=f"{tmp_path}/1.txt", tokenizer=kind, vocab_size=900)
    ours = gptjax.prepare(config).tokenizer
    export_model(stored_model(tokenizer=ours), tmp_path / "hf", "hf")
    theirs, back = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"), open_model(tmp_path / "hf").tokenizer
    assert (len(theirs), theirs.eos_token_id, back.eos_id) == (ours.vocab_size, ours.eos_id, ours.eos_id)
    ties = 0
    for text in PASSAGES + [text for text in AWKWARD if kind != "char" or "\r" not in text]:
        ids = theirs(text).input_ids
        assert back.encode(text) == ids and (kind == "word" or theirs.decode(ids) == back.decode(ids) == text)
        if ids != ours.encode(text):
            score = [sum(map(ours.processor.get_score, each)) for each in (ids, ours.encode(text))]
            assert kind == "unigram" and score[0] == pytest.approx(score[1], abs=1e-3), text
            ties += 1
    assert ties < len(PASSAGES) / 4


def test_a_borrowed_tokenizer_adds_no_token_that_the_model_never_saw(transformers, tmp_path):
    ours = load_tokenizer("google-t5/t5-small")  # There, it ends each text with </s>.
    export_model(stored_model(tokenizer=ours), tmp_path, "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("A cat.").input_ids == ours.encode("A cat.")


def test_a_start_token_is_put_first_on_both_sides(transformers, tmp_path):
    from gptjax.data.tokenizers.kinds import ByteTokenizer

    export_model(stored_model(LLAMA, ByteTokenizer(), start_id=256), tmp_path, "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("ab").input_ids == [256, 97, 98]
    assert gptjax.load(tmp_path).start_tokens == [256]


@pytest.mark.parametrize(
    "name", ["tiny", "125m", "gpt2", "gpt2_modern", "shakespeare", "shakespeare_fast", "shakespeare_best"]
)
def test_the_shipped_configs(transformers, tmp_path, name):
    """Their switches and widths, at one layer."""
    model = stored_model(dataclasses.replace(CLASSIC, **gptjax.load_config(name).model.to_dict()), num_layers=1)
    if name == "shakespeare":
        with pytest.raises(gptjax.Error, match="head_bias"):
            export_model(model, tmp_path, "hf")
    else:
        assert_same_logits(LanguageModel(model), load_there(transformers, export_model(model, tmp_path, "hf").path)[0])


@pytest.mark.parametrize("files", [chat_files, added_files])
def test_a_borrowed_model_reads_and_writes_as_it_does_there_and_back_there(transformers, tmp_path, files):
    lm = gptjax.load(with_weights(tmp_path / "original", files()))
    for folder in (tmp_path / "original", lm.export(tmp_path / "back", format="hf").path):
        theirs, tokenizer = load_there(transformers, folder)
        assert (len(tokenizer), tokenizer.eos_token_id) == (lm.tokenizer.vocab_size, lm.tokenizer.eos_id)
        for text in ("Note 12 ends", "Note <|stop|> the", "<|user|>Note<|stop|>the<|user|><|user|>"):
            assert tokenizer(text).input_ids == lm.start_tokens + lm.tokenizer.encode(text)
        ids = theirs.generate(**tokenizer("Note", return_tensors="pt"), max_new_tokens=6, do_sample=False)[0]
        assert lm.tokenizer.decode(ids) == "Note" + lm.generate("Note", 6, temperature=0)


@pytest.mark.parametrize("files", [chat_files, added_files])
def test_a_new_model_with_a_borrowed_tokenizer_gets_the_lenders_ids_there(transformers, tmp_path, files):
    ours = load_tokenizer(write(tmp_path / "lender", files()))
    export_model(stored_model(CLASSIC, ours, ours.start_id), tmp_path / "hf", "hf")
    lender, back = (transformers.AutoTokenizer.from_pretrained(tmp_path / name) for name in ("lender", "hf"))
    text = "Note 1<|stop|> ends</s><s>"
    assert back(text).input_ids == lender(text).input_ids
    assert (back.special_tokens_map, back.chat_template) == (lender.special_tokens_map, lender.chat_template)

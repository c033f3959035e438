"""Exported files in the real llama.cpp: the same ids, probabilities and greedy text."""

import argparse
import dataclasses
import io
import json
import re
import string
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hub import require_hub
from lenders import write
from llama_server import serving
from small_models import CLASSIC, LLAMA, next_log_probs, random_text, stored_model
from tokenizers import normalizers, pre_tokenizers

import gptjax
from gptjax.data import load_tokenizer
from gptjax.data.tokenizers.kinds import ByteTokenizer, CharTokenizer
from gptjax.data.tokenizers.tuning import for_chats
from gptjax.inference import LanguageModel
from gptjax.storage.models import export_model, open_model

pytestmark = pytest.mark.slow

ROTARY = dataclasses.replace(LLAMA, norm_eps=3e-3, rope_theta=300.0)
SCALING = {"rope_factor": 8.0, "rope_original_context": 32}
BIASES = {"qkv_bias": True, "attention_out_bias": True, "mlp_bias": True}
BARE = {"norm_scale": False, "embedding_norm": True, "qk_norm": True, "mlp": "relu2"}
# The MLP is 48 wide, so its second matrix does not divide into int8's blocks.
FAMILIES = {
    "gpt2": stored_model(CLASSIC, norm_eps=3e-3, num_kv_heads=2, mup_base_width=64, **BIASES),
    "gpt2 bare": stored_model(CLASSIC, norm_scale=False, norm_bias=False, mlp_bias=False, tie_embeddings=False),
    "gpt2 head bias": stored_model(CLASSIC, head_bias=True, mup_base_width=96),
    "llama": stored_model(ROTARY, head_dim=16, mup_base_width=96, **BIASES, **SCALING),
    "llama mistral": stored_model(ROTARY, sliding_window=72),
    "qwen2": stored_model(ROTARY, qkv_bias=True, tie_embeddings=True, embedding_norm=True),
    "qwen3": stored_model(ROTARY, qk_norm=True, qkv_bias=True, head_dim=48, mup_base_width=96),
    "qwen3 nanochat": stored_model(ROTARY, **BARE, mup_base_width=96),
    "arcee": stored_model(ROTARY, mlp="relu2", qkv_bias=True, head_dim=16, **SCALING),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model(tmp_path, family):
    stored, prompt = FAMILIES[family], random_text(60)
    lm = LanguageModel(stored)
    for quantize, tolerance in ((None, 0.004), ("int8", 0.06)):  # The log-probabilities spread by about 1.
        with serving(export_model(stored, tmp_path / f"{quantize}.gguf", "gguf", quantize).path) as there:
            tokens, theirs = there.log_probs(prompt, 10, stored.config.vocabulary)
        ours = next_log_probs(lm, lm.tokenizer.encode(prompt) + tokens)[len(prompt) - 1 : -1]
        assert np.abs(theirs - ours).mean() < tolerance
        assert quantize or tokens == ours.argmax(axis=-1).tolist()


GPT2, INSTRUCT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(argparse.__file__).read_text()[:40_000]
AWKWARD = [
    "Hello, world! It's 12345678 o'clock; I'LL pay $3.50.",
    "  two spaces before, three   within and one after ",
    "def f(x):\n\tif x:\r\n        return [x]  # so\n\n\n",
    "naïve café Жук 龘 日本語 🦤 👩‍👩‍👧 \xa0 ½ ²",
    "\\x41 \\n <0x41> <unk> <s> <|im_start|> </ s>",
    "\n",
]
COUNT = "Count from 1 to 10."
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Count to 3.\n"},
    {"role": "assistant", "content": "1, 2, 3"},
    {"role": "user", "content": "Name three colours."},
]


def assert_same_ids(there, stored, texts=AWKWARD):
    start = [] if stored.start_id is None else [stored.start_id]
    assert [there.encode(text) for text in texts] == [start + stored.tokenizer.encode(text) for text in texts]


def assert_same_chat(there, tokenizer):
    assert there.encode_chat(CHAT) == tokenizer.encode_chat(CHAT, add_generation_prompt=True)


def test_gpt2_with_the_simple_template(tmp_path):
    require_hub(GPT2)
    stored, prompt = open_model(GPT2), "The capital of France is"
    stored = dataclasses.replace(stored, tokenizer=for_chats(stored.tokenizer))
    with serving(export_model(stored, tmp_path / "a.gguf", "gguf").path) as there:
        assert_same_ids(there, stored)
        assert_same_chat(there, stored.tokenizer)
        assert there.greedy(prompt, 20)["content"] == LanguageModel(stored).generate(prompt, 20, temperature=0)
        assert there.greedy(prompt, 5, logit_bias=[[stored.tokenizer.turn_end_id, 100]])["stop_type"] == "eos"
    (tmp_path / "a.gguf").unlink()


def test_a_chat_model(tmp_path):
    """llama.cpp's int8 also rounds the activations, which can decide a close call. Counting has none."""
    require_hub(INSTRUCT)
    stored = open_model(INSTRUCT)
    lm, tokenizer = LanguageModel(stored), stored.tokenizer
    for quantize, question, ending in ((None, "What is the capital of France?", "stop"), ("int8", COUNT, "length")):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.encode_chat(messages, add_generation_prompt=True)
        with serving(export_model(stored, tmp_path / "a.gguf", "gguf", quantize).path) as there:
            assert_same_ids(there, stored)
            assert_same_chat(there, tokenizer)
            tokens = there.greedy(prompt, 32)["tokens"]
            reply = there.ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=32)["choices"][0]
        (tmp_path / "a.gguf").unlink()
        logits = lm.logits([[*prompt, *tokens, *[0] * 80][:80]])[0]
        assert logits[len(prompt) - 1 :][: len(tokens)].argmax(axis=-1).tolist() == tokens
        assert (reply["message"]["content"], reply["finish_reason"]) == (tokenizer.decode(tokens), ending)
        assert (tokens[-1] == tokenizer.turn_end_id) == (ending == "stop")


@pytest.mark.parametrize("blocks", ["gpt2", "tiny"])
def test_a_model_trained_here_on_chats(train, tmp_path, blocks):
    questions, answer = [line[-16:] for line in TEXT.splitlines() if line.strip()], "I am  a small model."
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text in questions]
    write(tmp_path, {"chats.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in chats)})
    shape = dict(gptjax.load_config("tiny").model) if blocks == "tiny" else {}
    shape |= {"d_model": 32, "context_length": 64}
    settings = {f"model__{key}": value for key, value in shape.items() if key != "vocab_size"}
    settings |= {"data__source": str(tmp_path / "chats.jsonl"), "data__tokenizer": "bpe", "data__vocab_size": 600}
    train(tmp_path / "run", train__steps=60, optimizer__learning_rate=0.02, train__eval_every=60, **settings)
    lm, stored, prompts = gptjax.load(tmp_path / "run"), open_model(tmp_path / "run"), ["Assistant:\n", "I am"]
    for quantize in (None, "int8"):
        with serving(export_model(stored, tmp_path / f"{quantize}.gguf", "gguf", quantize).path) as there:
            assert_same_ids(there, stored, [*AWKWARD, TEXT])
            assert_same_chat(there, lm.tokenizer)
            theirs = [there.greedy(prompt, 12)["content"] for prompt in prompts]
            reply = there.ask("v1/chat/completions", messages=chats[0][:1], temperature=0)["choices"][0]
        assert theirs == lm.generate(prompts, 12, temperature=0)
        assert (reply["message"]["content"], reply["finish_reason"]) == (answer, "stop")


def split_by(digits, whole_words=False, cleaning=None):
    """A byte-level tokenizer whose merges cross the borders of words, so that its way to split them shows."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": as_bytes.alphabet(), "special_tokens": ["<|begin|>", "<|endoftext|>"]}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    library.train_from_iterator(TEXT.splitlines(keepends=True) + AWKWARD[:4] * 30, trainer)
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
    words += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(words), "isolated"), as_bytes]
    )
    library.normalizer, library.decoder = cleaning, tokenizers.decoders.ByteLevel()
    library.add_tokens(["clock;"])
    spec = json.loads(library.to_str())
    spec["model"] |= {"ignore_merges": whole_words, "merges": spec["model"]["merges"][:-150]}
    return {"tokenizer.json": spec}


def like_llama_2(form):
    """SentencePiece's BPE with a space before each text, as it is or as transformers has converted it."""
    proto, options = io.BytesIO(), {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=proto, minloglevel=2, **options
    )
    if form == "model":
        settings = {"add_bos_token": True, "added_tokens_decoder": {700: {"content": "<|im_start|>", "special": True}}}
        return {"tokenizer.model": proto.getvalue(), "tokenizer_config.json": settings}
    processor = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    ids = {processor.id_to_piece(number): number for number in range(700)}
    halves = [(piece[:n], piece[n:]) for piece in list(ids)[259:] for n in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    library.add_special_tokens(["<unk>", "<s>", "</s>"])
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if form == "normalizer":
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return {"tokenizer.json": library.to_str()}


BORROWED = {
    "llama 3": lambda: split_by(r"\p{N}{1,3}", whole_words=True),
    "llama 3 by merges": lambda: split_by(r"\p{N}{1,3}"),
    "qwen2": lambda: split_by(r"\p{N}", cleaning=normalizers.NFC()),
    "llama 2": lambda: like_llama_2("model"),
    "llama 2 converted": lambda: like_llama_2("normalizer"),
    "mistral converted": lambda: like_llama_2("metaspace"),
}


@pytest.mark.parametrize("name", BORROWED)
def test_a_borrowed_tokenizer(tmp_path, capsys, name):
    tokenizer = load_tokenizer(write(tmp_path / "lender", BORROWED[name]()))
    stored, texts = stored_model(LLAMA, tokenizer, tokenizer.start_id, num_layers=1), [*AWKWARD, TEXT]
    with serving(export_model(stored, tmp_path / "a.gguf", "gguf").path) as there:
        if name == "mistral converted":
            assert "a text that starts with one" in capsys.readouterr().err
            texts = [text.lstrip(" ") for text in texts]
        assert_same_ids(there, stored, texts)


@pytest.mark.parametrize("kind", ["byte", "char"])
def test_bytes_and_characters(tmp_path, kind):
    texts = [*AWKWARD, "\0 \u2581 <en", string.ascii_letters]
    tokenizer = ByteTokenizer() if kind == "byte" else CharTokenizer("".join(sorted(set("".join(texts)))), eos=True)
    stored = stored_model(LLAMA, for_chats(tokenizer), num_layers=1)
    with serving(export_model(stored, tmp_path / "a.gguf", "gguf").path) as there:
        assert_same_ids(there, stored, texts)
        assert_same_chat(there, stored.tokenizer)
        assert [there.ask("detokenize", tokens=tokenizer.encode(text))["content"] for text in texts] == texts
        assert there.greedy("Hello", 5, logit_bias=[[tokenizer.eos_id, 100]])["stop_type"] == "eos"


@pytest.mark.parametrize(
    "form, opening, lacking",
    [("model", "{{ bos_token }}", None), ("normalizer", "", "<s>"), ("metaspace", "{{ bos_token }}", "a space")],
)
def test_a_borrowed_template(tmp_path, capsys, form, opening, lacking):
    turns = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    template = opening + turns + "{% if add_generation_prompt %}assistant:{% endif %}"
    files = like_llama_2(form) | {"chat_template.jinja": template}
    files["tokenizer_config.json"] = files.get("tokenizer_config.json", {}) | {"eos_token": "</s>"}
    tokenizer = load_tokenizer(write(tmp_path / "lender", files))
    stored = stored_model(LLAMA, tokenizer, tokenizer.start_id, num_layers=1)
    with serving(export_model(stored, tmp_path / "a.gguf", "gguf").path) as there:
        assert_same_chat(there, tokenizer)
        prompt = {None: "Hello", "<s>": "<s>Hello", "a space": " Hello"}[lacking]
        assert there.encode(prompt, specials=True) == [tokenizer.start_id, *tokenizer.encode("Hello")]
    assert re.findall("a plain prompt needs (.*) first", capsys.readouterr().err) == [lacking] * bool(lacking)


@pytest.mark.parametrize("in_file", [True, False])
def test_chats_are_spaced_as_a_llama_tokenizers_settings_say_whatever_its_file_does(tmp_path, in_file):
    spec = json.loads(like_llama_2("normalizer")["tokenizer.json"])
    spec["normalizer"]["normalizers"] = spec["normalizer"]["normalizers"][not in_file :]
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": not in_file}
    template = "{{ bos_token }}{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    files = {"tokenizer.json": spec, "tokenizer_config.json": settings, "chat_template.jinja": template}
    tokenizer = load_tokenizer(write(tmp_path / "lender", files))
    stored = stored_model(LLAMA, tokenizer, tokenizer.start_id, num_layers=1)
    with serving(export_model(stored, tmp_path / "a.gguf", "gguf").path) as there:
        assert_same_chat(there, tokenizer)

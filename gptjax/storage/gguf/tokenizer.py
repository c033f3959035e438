"""Describes a tokenizer to llama.cpp, so that it gives the same ids there, or refuses it."""

import contextlib
import json
import re
from typing import Any

from gptjax.data.tokenizers.kinds import (
    SPACE_MARK,
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from gptjax.system import console
from gptjax.system.errors import Error

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # SentencePiece numbers them alike.
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_CHAT = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has each way to split text built in, under a name. Here are the steps, and whether a word that is a token
# is taken whole, whatever the merges would make of it.
_SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), False): "smaug-bpe",
    ((_WORDS % r"\p{N}", "bytes"), False): "qwen2",
}


def tokenizer_settings(tokenizer: Tokenizer, start_id: int | None) -> dict[str, Any]:
    if isinstance(tokenizer, ByteTokenizer | CharTokenizer) and start_id is None:
        settings = _from_units(tokenizer)
    elif isinstance(tokenizer, SentencePieceTokenizer):
        settings = _from_sentencepiece(tokenizer)
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        settings = _from_library(tokenizer)
    else:
        raise _refusal(tokenizer, "it has no tokenizer of this kind")
    numbers = {token: number for number, token in enumerate(settings["tokens"])}
    if len(numbers) < tokenizer.vocab_size:
        raise _refusal(tokenizer, "two tokens have the same spelling there")

    # Where one is left out, llama.cpp assumes a number, and would end a text at some ordinary token.
    conventions, foremost = tokenizer.conventions, (tokenizer.eos_id, tokenizer.turn_end_id)
    ends = sorted(tokenizer.end_ids, key=lambda number: number not in foremost)
    if not ends and settings["model"] != "rwkv":
        raise Error(
            "llama.cpp needs an end token, and this model's tokenizer has none. Export with --format=gptjax, "
            "or train with data.end_token set to one of its special tokens."
        )
    named = {key: numbers.get(conventions.token(f"{key}_token")) for key in ("bos", "pad")}
    starts = [number for number in (start_id, named["bos"], *ends) if number is not None]
    special = dict(zip(("eos", "eot", "eom"), ends, strict=False)) | dict(zip(["bos"], starts, strict=False))
    if more := [tokenizer.spell(number) for number in ends[3:]]:
        console.warn(f"a GGUF file names three end tokens, so llama.cpp may write on after {' and '.join(more)}.")
    settings |= {f"{key}_token_id": n for key, n in (special | {"padding": named["pad"]}).items() if n is not None}
    settings |= {"add_bos_token": start_id is not None, "add_eos_token": False}
    with contextlib.suppress(Error):  # Without a template that works, there are only plain prompts.
        settings |= _for_chats(tokenizer, settings)
    if settings.get("add_space_prefix") and USER_DEFINED in settings["token_type"]:
        example = settings["tokens"][settings["token_type"].index(USER_DEFINED)]
        console.warn(f"llama.cpp puts a space after each added token, such as {example!r}, where gptjax may not.")
    template = {"tokenizer.chat_template": conventions.chat_template} if conventions.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | template


def _for_chats(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, bool]:
    """llama.cpp opens chats and plain prompts alike. Where this tokenizer does not, chats have their way."""
    chat = tokenizer.chat_template.render(_CHAT)
    ids, changes, lacking = tokenizer.encode_chat(_CHAT), {}, []
    if settings["add_bos_token"] and ids[:1] != [settings["bos_token_id"]]:
        changes["add_bos_token"] = False
        lacking.append(tokenizer.spell(settings["bos_token_id"]))
    if "add_space_prefix" in settings:  # It puts that space after each marker too.
        added = sum(settings["tokens"][n].count(SPACE_MARK) for n in ids) - len(re.findall("[ \u2581]", chat.text))
        changes["add_space_prefix"] = spaced = added >= sum(map(bool, chat.between()))
        if added > 0 and not spaced:
            console.warn("in llama.cpp, a chat lacks a space that this tokenizer adds, so an id or two differ.")
        if spaced and not settings["add_space_prefix"]:
            console.warn("the file is set up for chats. In llama.cpp, a plain prompt gets a space before it.")
        lacking += ["a space"] * (settings["add_space_prefix"] and not spaced)
    if lacking:
        console.warn(f"the file is set up for chats. In llama.cpp, a plain prompt needs {' and '.join(lacking)} first.")
    return changes


def _refusal(tokenizer: Tokenizer, cause: str) -> Error:
    borrowed = tokenizer.kind in ("sentencepiece", "huggingface")
    which = "this model's borrowed data.tokenizer" if borrowed else f"data.tokenizer={tokenizer.kind}"
    return Error(
        f"llama.cpp cannot give the ids of {which}: {cause}. "
        "Export with --format=gptjax, or train with --config.data.tokenizer=bpe."
    )


def _from_units(tokenizer: ByteTokenizer | CharTokenizer) -> dict[str, Any]:
    """RWKV's tokenizer only looks up strings of bytes: it marks no spaces, and does without an end token."""
    if isinstance(tokenizer, ByteTokenizer):
        units = [bytes([byte]) for byte in range(256)]
    else:
        units = [character.encode() for character in tokenizer.characters]
    tokens = ["".join(f"\\x{byte:02x}" for byte in unit) for unit in units]
    end = [] if tokenizer.eos_id is None else [tokenizer.spell(tokenizer.eos_id)]
    return {"model": "rwkv", "tokens": tokens + end, "token_type": [NORMAL] * len(tokens) + [CONTROL] * len(end)}


def _from_sentencepiece(tokenizer: SentencePieceTokenizer) -> dict[str, Any]:
    proto = tokenizer.parsed()
    trainer, cleaning = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback:
        raise _refusal(tokenizer, "of SentencePiece's models it has only BPE that spells rare characters in bytes")
    if cleaning.precompiled_charsmap or cleaning.remove_extra_whitespaces or trainer.treat_whitespace_as_suffix:
        raise _refusal(tokenizer, "it does not normalize text as this one does")
    pieces = [(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    pieces += [(name, 0.0, CONTROL if special else USER_DEFINED) for name, special in tokenizer.added]
    tokens, scores, types = map(list, zip(*pieces, strict=True))
    settings = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types}
    return settings | {"add_space_prefix": cleaning.add_dummy_prefix, "unknown_token_id": tokenizer.processor.unk_id()}


def _from_library(tokenizer: HuggingFaceTokenizer) -> dict[str, Any]:
    spec = json.loads(tokenizer.backend.to_str())  # As today's library writes it, however old the file is.
    model, normalizers, splitters = spec["model"], _steps(spec["normalizer"]), _steps(spec["pre_tokenizer"])
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _refusal(tokenizer, f"its {model['type']} model is not the plain BPE that llama.cpp has")
    tokens = [f"[unused {number}]" for number in range(tokenizer.vocab_size)]
    types = [UNUSED] * len(tokens)
    for token, number in model["vocab"].items():
        tokens[number], types[number] = token, NORMAL
    for token in spec["added_tokens"]:
        if not token["special"] and (token["lstrip"] or token["rstrip"] or token["single_word"]):
            raise _refusal(tokenizer, f"its added token {token['content']!r} depends on the text around it")
        tokens[token["id"]], types[token["id"]] = token["content"], CONTROL if token["special"] else USER_DEFINED
    if model["byte_fallback"] and model["vocab"].keys() >= set(_BYTES) and not model["ignore_merges"]:
        return _as_sentencepiece(tokenizer, model, tokens, types, normalizers + splitters)

    steps = tuple(name for step in splitters for name in _splitting(step))
    if not (splitter := _SPLITTERS.get((steps, model["ignore_merges"]))):
        raise _refusal(tokenizer, "its pre-tokenizer is none of GPT-2's, SmolLM2's, Llama 3's and Qwen2's")
    if any(step["type"] != "NFC" for step in normalizers):
        raise _refusal(tokenizer, "it does not normalize text as this one does")
    if normalizers:
        console.warn("this tokenizer joins accents to their letters (NFC), and llama.cpp does not. Give it NFC text.")
    merges = [" ".join(pair) for pair in model["merges"]] or ["no merges"]  # The list must not be empty.
    return {"model": "gpt2", "pre": splitter, "tokens": tokens, "token_type": types, "merges": merges}


def _as_sentencepiece(
    tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str], types: list[int], steps: list[dict[str, Any]]
) -> dict[str, Any]:
    """For a tokenizer.json that was converted from SentencePiece's BPE, as Llama 2's and Mistral's were."""
    prefixed, space = False, " "
    for step in steps:
        if step["type"] == "Prepend" and step["prepend"] in (SPACE_MARK, " "):
            prefixed = True
        elif step["type"] == "Replace" and {step["pattern"].get("String"), step["content"]} == {SPACE_MARK, " "}:
            space = step["content"]
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE_MARK and not step["split"]:
            space, prefixed = SPACE_MARK, step["prepend_scheme"] != "never"
            if prefixed and not tokenizer.conventions.chat_template:
                console.warn("llama.cpp puts a space before a text that starts with one, and this tokenizer does not.")
        else:
            raise _refusal(tokenizer, f"it lacks this tokenizer's {step['type']} step")
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    for name in _BYTES:
        types[model["vocab"][name]] = BYTE
    tokens = [t.replace(space, SPACE_MARK) if kind == NORMAL else t for t, kind in zip(tokens, types, strict=True)]
    if SPACE_MARK not in tokens:
        raise _refusal(tokenizer, "it has no token for a space")
    return {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types, "add_space_prefix": prefixed}


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return [step for each in stage.get("normalizers", stage.get("pretokenizers", [])) for step in _steps(each)]
    return [stage] if stage else []


def _splitting(step: dict[str, Any]) -> list[str]:
    """A step of a pre-tokenizer, in the terms of `_SPLITTERS`."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["words", "bytes"] if step["use_regex"] else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    return ["unknown"]

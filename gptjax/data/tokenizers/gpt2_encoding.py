"""GPT-2's own tokenizer on tiktoken, which gives the ids of the `tokenizers` library at twice its speed."""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

# The two libraries merge by different rules, which are known to agree on this vocabulary but not on all.
_GPT2_SHA256 = "f43edfac33636658415b555d8c9565b369628e2ae2b143b6e19e119db456b3cf"
_GPT2_PIECES = 50_256
_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_GAP = "\0"  # Stands between texts.
_LONGEST_CHARS = 1 << 14  # On far longer runs of one kind of character, its regex overflows its stack.


def gpt2_encoder(spec: dict[str, Any]) -> Callable[[list[str]], list[np.ndarray]] | None:
    """For a tokenizer.json that is GPT-2's, a function from texts for which `suits` holds to their ids."""
    model, splitter = spec["model"], spec.get("pre_tokenizer") or {}
    if (
        (splitter.get("type"), splitter.get("add_prefix_space")) != ("ByteLevel", False)
        or not splitter.get("use_regex", True)
        or spec.get("normalizer")
        or any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        or not all(token["special"] and token["id"] >= _GPT2_PIECES for token in spec["added_tokens"])
        or "merges" not in model
    ):
        return None
    pieces = sorted(model["vocab"], key=model["vocab"].get)[:_GPT2_PIECES]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if hashlib.sha256("\n".join(pieces + merges).encode()).hexdigest() != _GPT2_SHA256:
        return None
    import tiktoken

    # Its first 256 pieces spell the bytes: those that print as themselves, then the others.
    order = sorted(range(256), key=lambda byte: byte == 32 or not chr(byte).isprintable())
    unspell = {ord(piece): byte for piece, byte in zip(pieces, order, strict=False)}
    ranks = {piece.translate(unspell).encode("latin-1"): model["vocab"][piece] for piece in pieces}
    encoding = tiktoken.Encoding("gpt2", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={_GAP: _GPT2_PIECES})

    def encode(texts: list[str]) -> list[np.ndarray]:
        # In one call, since each has to wait for the interpreter's lock afterwards.
        ids = encoding.encode_to_numpy(_GAP.join([*texts, ""]), allowed_special="all").view(np.int32)
        ends = np.flatnonzero(ids == _GPT2_PIECES).tolist()
        return [ids[before + 1 : end] for before, end in itertools.pairwise([-1, *ends])]

    return encode


def suits(text: str) -> bool:
    """The libraries may know different versions of Unicode, so characters that Python doesn't know are left out."""
    if len(text) > _LONGEST_CHARS or _GAP in text:
        return False
    return text.isascii() or text.replace("\n", "").replace("\t", "").replace("\xa0", "").isprintable()

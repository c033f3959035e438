"""Writes a tokenizer for transformers: a model's own as it came, and any other so that it gives the same ids."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from gptjax.data.tokenizers.borrowed import starting_with
from gptjax.data.tokenizers.conventions import ADDED, SETTINGS, SPECIALS
from gptjax.data.tokenizers.kinds import (
    SPACE_MARK,
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    WordTokenizer,
)
from gptjax.system.errors import Error, require
from gptjax.system.files import write_atomic, write_json

_END = "<|endoftext|>"
_LENT_SETTINGS = (
    *("bos_token", "pad_token", "unk_token", "additional_special_tokens", "extra_special_tokens", "chat_template"),
)


def write_hf_tokenizer(tokenizer: Tokenizer, folder: Path, context_length: int, start_id: int | None) -> None:
    conventions, files = tokenizer.conventions, tokenizer.conventions.files
    extended = isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.added  # transformers converts it itself.
    spaced = conventions.chat_template and conventions.prefix_scheme  # Only its own class spaces chats alike.
    if SETTINGS in files and (conventions.model is not None or extended or spaced):
        assert isinstance(tokenizer, HuggingFaceTokenizer | SentencePieceTokenizer)
        content = tokenizer.definition if isinstance(tokenizer, HuggingFaceTokenizer) else tokenizer.proto
        write_atomic(folder / str(conventions.vocabulary_file), content)
    else:
        _write_converted(tokenizer, folder, context_length, start_id)
        files = {name: text for name, text in files.items() if name not in (SETTINGS, SPECIALS, ADDED)}
    for name, text in files.items():
        write_atomic(folder / name, text.encode())


def _write_converted(tokenizer: Tokenizer, folder: Path, context_length: int, start_id: int | None) -> None:
    conventions = tokenizer.conventions
    converted = _convert(tokenizer)
    # A borrowed tokenizer may wrap texts in tokens that this model never saw there.
    if converted.num_special_tokens_to_add(False):
        converted.post_processor = processors.Sequence([])
    converted.no_truncation()
    converted.no_padding()
    if getattr(converted.model, "dropout", None):
        converted.model.dropout = None
    settings = {key: value for key, value in conventions.settings.items() if key in _LENT_SETTINGS}
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],
        # Text that spells a special token is ordinary text here. But that is how a chat template writes them.
        "split_special_tokens": conventions.chat_template is None and conventions.model is None,
        "clean_up_tokenization_spaces": False,
    }
    if tokenizer.eos_id is not None:
        settings["eos_token"] = converted.id_to_token(tokenizer.eos_id)
        converted.add_special_tokens([settings["eos_token"]])
    if start_id is not None:
        start = settings["bos_token"] = converted.id_to_token(start_id)
        converted.add_special_tokens([start])
        converted.post_processor = starting_with(str(start), start_id)
    if isinstance(tokenizer, SentencePieceTokenizer) and isinstance(converted.model, models.BPE):
        # For llama.cpp's converter, which would misread the real spaces in tokenizer.json and mark each text's start.
        write_atomic(folder / "tokenizer.model", tokenizer.proto)
        prefixed = tokenizer.parsed().normalizer_spec.add_dummy_prefix
        settings |= {"add_prefix_space": prefixed, "add_bos_token": start_id is not None}
    converted.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / SETTINGS, settings)


def _convert(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizers.Tokenizer.from_buffer(tokenizer.definition)
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _from_sentencepiece(tokenizer)

    def numbered(pieces: list[str], end: str = _END) -> dict[str, int]:
        return {piece: number for number, piece in enumerate(pieces + [end] * (tokenizer.eos_id is not None))}

    if isinstance(tokenizer, ByteTokenizer):
        vocabulary = numbered([f"<0x{byte:02X}>" for byte in range(256)])
        result = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        result.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    elif isinstance(tokenizer, CharTokenizer):
        result = tokenizers.Tokenizer(models.WordLevel(numbered(list(tokenizer.characters)), "<unk>"))
        result.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        result.decoder = decoders.Fuse()
    elif isinstance(tokenizer, WordTokenizer):
        # With a space in them, these two are unlike any word, such as WikiText's own "<unk>".
        words = tokenizer.words + ["<unknown word>"] * (tokenizer.unk_id is not None)
        result = tokenizers.Tokenizer(models.WordLevel(numbered(words, "<end of text>"), "<unknown word>"))
        result.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\x1c-\x1f]+"), "removed")  # As str.split does.
    else:
        raise Error(f"transformers has no equivalent of the {tokenizer.kind} tokenizer. Use --format=gptjax.")
    return result


def _from_sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    """Pieces are written with real spaces, which leaves a literal space mark to be spelled in bytes."""
    proto = tokenizer.parsed()
    trainer, cleaning, unk_id = proto.trainer_spec, proto.normalizer_spec, tokenizer.processor.unk_id()
    require(
        trainer.model_type in (trainer.BPE, trainer.UNIGRAM)
        and not (trainer.treat_whitespace_as_suffix or tokenizer.added)
        and not any(piece.type in (piece.USER_DEFINED, piece.UNUSED) for piece in proto.pieces),
        "This SentencePiece model has user-defined pieces or a type that cannot be converted for transformers. "
        "Use --format=gptjax.",
    )
    pieces = [piece.piece.replace(SPACE_MARK, " ") for piece in proto.pieces]
    scores = {text: piece.score for text, piece in zip(pieces, proto.pieces, strict=True) if piece.type == piece.NORMAL}
    if trainer.model_type == trainer.BPE:
        splits = (
            (text[:n], text[n:]) for text in sorted(scores, key=lambda t: -scores[t]) for n in range(1, len(text))
        )
        merges = [(left, right) for left, right in splits if left in scores and right in scores]
        vocabulary = {text: number for number, text in enumerate(pieces)}
        options = {"unk_token": pieces[unk_id], "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        result = tokenizers.Tokenizer(models.BPE(vocabulary, merges, **options))
    else:
        # Text must never match the name of a byte or a special token: such a match scores too low to win, and
        # where the name's characters have no pieces to beat it, the text is cut at them.
        ranked = [(text, scores.get(text, -1e4)) for text in pieces]
        result = tokenizers.Tokenizer(models.Unigram(ranked, unk_id, trainer.byte_fallback))
        if trainer.byte_fallback and (lacking := set("".join(set(pieces) - set(scores))) - set(scores)):
            pattern = "".join(f"\\x{{{ord(character):x}}}" for character in sorted(lacking))
            result.pre_tokenizer = pre_tokenizers.Split(Regex(f"[{pattern}]"), "isolated")

    steps: list[Any] = [normalizers.Precompiled(cleaning.precompiled_charsmap)] if cleaning.precompiled_charsmap else []
    if cleaning.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if tokenizer.kind == "sentencepiece":
        steps.append(normalizers.Replace(SPACE_MARK, " "))
    result.normalizer = normalizers.Sequence(steps + [normalizers.Prepend(" ")] * cleaning.add_dummy_prefix)
    unprefix = [decoders.Strip(" ", left=1)] * cleaning.add_dummy_prefix
    result.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *unprefix])
    return result

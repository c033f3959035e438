"""Makes tokenizers give the same ids here and in transformers: writes tokenizer.json, and finds the start token."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from gptjax.data.tokenizers.kinds import (
    SPACE_MARK,
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    WordTokenizer,
)
from gptjax.storage.folders import ModelFolder
from gptjax.system.errors import Error, require
from gptjax.system.files import read_json, write_json

_END = "<|endoftext|>"


def start_token(tokenizer: Tokenizer, folder: ModelFolder) -> int | None:
    """The token that transformers puts before every text, if it puts one."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        marked = tokenizer.backend.encode("a")
        return marked.ids[0] if marked.special_tokens_mask[:1] == [1] else None
    if isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.processor.bos_id() >= 0:
        settings = folder.find("tokenizer_config.json")
        return tokenizer.processor.bos_id() if settings and read_json(settings).get("add_bos_token") else None
    return None


def write_hf_tokenizer(tokenizer: Tokenizer, folder: Path, context_length: int, start_id: int | None) -> None:
    converted = _convert(tokenizer)
    # A borrowed tokenizer may wrap texts in tokens that this model never saw there.
    if converted.num_special_tokens_to_add(False):
        converted.post_processor = processors.Sequence([])
    converted.no_truncation()
    converted.no_padding()
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,  # Text that spells a special token is ordinary text.
        "clean_up_tokenization_spaces": False,
    }
    if tokenizer.eos_id is not None:
        settings["eos_token"] = converted.id_to_token(tokenizer.eos_id)
        converted.add_special_tokens([settings["eos_token"]])
    if start_id is not None:
        start = settings["bos_token"] = converted.id_to_token(start_id)
        converted.add_special_tokens([start])
        converted.post_processor = processors.TemplateProcessing([start, "$A"], special_tokens=[(start, start_id)])
    converted.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", settings)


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
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.proto)  # type: ignore[attr-defined]
    trainer, cleaning, unk_id = proto.trainer_spec, proto.normalizer_spec, tokenizer.processor.unk_id()
    require(
        trainer.model_type in (trainer.BPE, trainer.UNIGRAM)
        and not trainer.treat_whitespace_as_suffix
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

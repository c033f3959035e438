"""Reads the tokenizer in a Hugging Face folder, with the added, start and end tokens that it has in transformers."""

import re
from typing import Any

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.tokenizers.base import Tokenizer
from gptjax.data.tokenizers.conventions import GENERATION, Conventions, listed
from gptjax.data.tokenizers.kinds import HuggingFaceTokenizer, SentencePieceTokenizer
from gptjax.system.errors import require
from gptjax.system.files import read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.model", "merges.txt")
MODEL_FILES = ("config.json", GENERATION)
_USUAL_ENDS = ("<|endoftext|>", "</s>", "[SEP]")
_OTHER_ENDS = re.compile(r"[\W_]+(eos|eod|end|end.?of.?(text|sentence|sequence|document))[\W_]+", re.IGNORECASE)
_LISTED = 8


def read(path: epath.Path, rules: int) -> Tokenizer:
    """Under `data.reading_rules=1` there is no start token, the settings add none, and fewer end tokens are found."""
    folder = path.parent
    config, generation = (read_json(folder / name) if (folder / name).exists() else {} for name in MODEL_FILES)
    is_sentencepiece = path.suffix == ".model"
    conventions = Conventions.read(folder, path.name if is_sentencepiece else "tokenizer.json")
    family = f"{config.get('model_type')} {conventions.settings.get('tokenizer_class')}"
    require(
        path.name != "merges.txt" or rules == 1 or "qwen" not in family.lower(),
        f"{folder} has no tokenizer.json, and its merges.txt does not say how Qwen splits a text. "
        "Load the tokenizer in transformers, and call save_pretrained to write that file.",
    )
    applied = conventions if rules > 1 else Conventions()
    rows = config.get("vocab_size")  # Tokens are often added without a row in the model, which can't read them.
    tokenizer: Tokenizer
    if is_sentencepiece:
        tokenizer, start_id, ends = _read_sentencepiece(path, applied, rows)
    else:
        tokenizer = HuggingFaceTokenizer(_definition(path, applied, rows), None)
        start_id, lookup = _start_id(tokenizer), tokenizer.backend.token_to_id
        given = [each.get("eos_token_id") for each in (conventions.settings, config)]
        ends = [lookup(conventions.token("eos_token") or ""), *(number for ids in given for number in listed(ids)[:1])]
        ends += map(lookup, _USUAL_ENDS)
    if rules > 1:
        ends += listed(generation.get("eos_token_id"))
        ends += [number for name, number in tokenizer.named.items() if _OTHER_ENDS.fullmatch(name)]
    eos_id = next((number for number in ends if number is not None and 0 <= number < tokenizer.vocab_size), None)
    tokenizer.bound(start_id if rules > 1 else None, eos_id)
    tokenizer.conventions = applied
    return tokenizer


def _read_sentencepiece(
    path: epath.Path, conventions: Conventions, rows: int | None
) -> tuple[SentencePieceTokenizer, int | None, list[int | None]]:
    """With its start token, and the candidates for its end token."""
    tokenizer = SentencePieceTokenizer(path.read_bytes())

    def lookup(name: str | None) -> int | None:
        number = tokenizer.processor.piece_to_id(name or "")
        return number if tokenizer.processor.id_to_piece(number) == name else None

    lacking = [token for token in conventions.added_tokens if lookup(token["content"]) is None]
    if lacking := lacking[: rows and max(0, rows - tokenizer.vocab_size)]:
        added = [(token["content"], bool(token.get("special"))) for token in lacking]
        tokenizer = SentencePieceTokenizer(tokenizer.proto, added=added)
    starts = [lookup(conventions.token("bos_token")), tokenizer.processor.bos_id()]
    start_id = next((number for number in starts if number is not None and number >= 0), None)
    ends = [lookup(conventions.token("eos_token")), tokenizer.eos_id]
    return tokenizer, start_id if conventions.settings.get("add_bos_token") else None, ends


def _definition(path: epath.Path, conventions: Conventions, rows: int | None) -> bytes:
    """The tokenizer.json that transformers would save. One that lacks nothing stays as it is, to the byte."""
    import tokenizers

    backend: Any
    if path.name == "merges.txt":
        prefixed = bool(conventions.settings.get("add_prefix_space"))
        backend = tokenizers.ByteLevelBPETokenizer(str(path.parent / "vocab.json"), str(path), prefixed)
        backend.add_special_tokens([name for name in ["<|endoftext|>"] if backend.token_to_id(name) is not None])
        start = conventions.token("bos_token") or "<|endoftext|>"
        if conventions.settings.get("add_bos_token"):  # Beside a tokenizer.json, this setting has no effect.
            backend.post_processor = starting_with(start, backend.token_to_id(start))
        definition = backend.to_str().encode()
    else:
        definition = path.read_bytes()
    if not conventions.added_tokens:
        return definition
    backend = tokenizers.Tokenizer.from_buffer(definition)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in conventions.added_tokens:
        if token["content"] not in known and (
            backend.token_to_id(token["content"]) is not None or not rows or backend.get_vocab_size() < rows
        ):
            backend.add_tokens([tokenizers.AddedToken(**token)])
    return definition if len(backend.get_added_tokens_decoder()) == len(known) else backend.to_str().encode()


def starting_with(name: str, number: int) -> Any:
    """The library's step that puts this token before every text."""
    from tokenizers import processors

    return processors.TemplateProcessing([name, "$A"], special_tokens=[(name, number)])


def _start_id(tokenizer: HuggingFaceTokenizer) -> int | None:
    if not tokenizer.backend.num_special_tokens_to_add(False):
        return None
    marked = tokenizer.backend.encode(tokenizer.decode([int(tokenizer.token_bytes.argmax())]))  # Text that it knows.
    return marked.ids[0] if marked.special_tokens_mask[0] else None


def set_end_token(tokenizer: Tokenizer, data: DataConfig) -> None:
    """Applies `data.end_token`. A model that is trained with the tokenizer will stop at its end token."""
    if data.end_token is not None:
        require(
            not data.end_token or data.end_token in tokenizer.named,
            f"data.end_token={data.end_token!r} is no special token of this tokenizer. {how_to_end(tokenizer)}",
        )
        tokenizer.bound(tokenizer.start_id, tokenizer.named.get(data.end_token))
    if tokenizer.eos_id is not None and tokenizer.eos_id in tokenizer.named.values():
        tokenizer.conventions = tokenizer.conventions.ending_with(tokenizer.spell(tokenizer.eos_id), tokenizer.eos_id)


def how_to_end(tokenizer: Tokenizer) -> str:
    names = [repr(name) for name in tokenizer.named]
    choices = ", ".join(names[:_LISTED] + ["..."] * (len(names) > _LISTED))
    without = 'To join documents with nothing between them, set --config.data.end_token="".'
    return f"Set --config.data.end_token to one of {choices}. {without}" if names else without

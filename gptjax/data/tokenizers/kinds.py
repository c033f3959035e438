"""Every kind of tokenizer behind one interface, and their stored form."""

import array
import hashlib
import itertools
import json
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gptjax.data.tokenizers import gpt2_encoding
from gptjax.data.tokenizers.cutting import cut
from gptjax.system.checksums import sealed
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, write_atomic, write_json

FORMAT_VERSION = 1
DESCRIPTION = "gptjax_tokenizer.json"
SPACE_MARK = "\u2581"  # How SentencePiece spells a space.
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")

# The libraries slow down, and take hundreds of bytes a character, on long texts.
_CHUNK_CHARS = 8192
CONTEXT_CHARS = 16
# What normalisers fold and vocabularies lack: case, whitespace, accents, compatibility forms and rare scripts.
_PROBE = f"A  b\tc\r\n\n {string.printable[:94]} É \ufb01 \uff21 Жук 龘 ᚠ \U00010000 \U0001f9a4 z"


class Tokenizer:
    """Turns text into ids and back.

    `eos_id` follows each document, and is None where there is no such token. `token_bytes` holds the UTF-8
    bytes that each token stands for, 0 for special tokens.
    """

    kind: str
    eos_id: int | None
    token_bytes: np.ndarray

    @property
    def vocab_size(self) -> int:
        return len(self.token_bytes)

    @cached_property
    def lossless(self) -> bool:
        """Whether the ids tell all of a text. If not, a loss leaves out what they hide, and gives no bits a byte."""
        if self.kind not in ("sentencepiece", "huggingface"):
            return self.kind != "word"  # It drops the whitespace, and may have `<unk>`.
        try:
            return self.decode(self.encode(_PROBE)).removeprefix(" ") == _PROBE
        except Exception:  # The tokenizers library raises nothing narrower for a character that it lacks.
            return False

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens, and takes text that spells one as ordinary text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"The text holds {text[error.start]!r}, which is not Unicode. Remove it.") from None
        return self._encode([text])[0].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens."""
        numbers = [int(number) for number in ids]
        for number in (min(numbers, default=0), max(numbers, default=0)):
            require(0 <= number < self.vocab_size, f"Token {number} is not within 0 to {self.vocab_size - 1}.")
        return self._decode([number for number in numbers if self.token_bytes[number]])

    def encode_batch(self, texts: Sequence[str], contexts: Sequence[str] | None = None) -> list[np.ndarray]:
        """The ids of each text, which continues its context if it has one. Threads may call this at once."""
        chunks = [
            [(context[-CONTEXT_CHARS:], text)] if len(text) <= _CHUNK_CHARS else list(_chunks([text], context))
            for text, context in zip(texts, contexts or [""] * len(texts), strict=True)
        ]
        encoded = self._encode_chunks([chunk for group in chunks for chunk in group])
        return [next(encoded) if len(g) == 1 else np.concatenate([*itertools.islice(encoded, len(g))]) for g in chunks]

    def encode_pieces(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """Streams the ids of one text of any length."""
        chunks = _chunks(pieces)
        while batch := list(itertools.islice(chunks, 32)):
            yield np.concatenate(list(self._encode_chunks(batch)))

    def _encode_chunks(self, chunks: list[tuple[str, str]]) -> Iterator[np.ndarray]:
        if self.kind not in ("sentencepiece", "huggingface"):
            yield from self._encode([chunk for _, chunk in chunks])
            return
        # Others' tokenizers may mark the start of a text. A chunk is encoded after the characters before it,
        # whose ids are then dropped, so that only the true start is marked.
        joined = self._encode([context + chunk for context, chunk in chunks])
        leads = iter(self._encode([context for context, _ in chunks if context]))
        for (context, chunk), ids in zip(chunks, joined, strict=True):
            if context:
                lead = next(leads)
                ids = ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else self._encode_apart(chunk)
            yield ids

    def _encode_apart(self, chunk: str) -> np.ndarray:
        """For a chunk whose first token would join the one before: after a context that it can't join."""
        for context in ("\n", "0"):
            lead, ids = self._encode([context, context + chunk])
            if len(lead) and np.array_equal(ids[: len(lead)], lead):
                return ids[len(lead) :]
        return self._encode([chunk])[0]

    @cached_property
    def fingerprint(self) -> str:
        description, files = self._stored()
        digest = hashlib.sha256(json.dumps([self.kind, self.eos_id, description]).encode())
        for content in files.values():
            digest.update(content)
        return digest.hexdigest()[:32]

    def save(self, folder: PathLike) -> None:
        description, files = self._stored()
        for name, content in files.items():
            write_atomic(as_path(folder) / name, content)
        description = {"kind": self.kind, "vocab_size": self.vocab_size, "eos_id": self.eos_id, **description}
        write_json(as_path(folder) / DESCRIPTION, sealed({"format_version": FORMAT_VERSION, **description}))

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        raise NotImplementedError

    def _decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """What to add to the description, and the files that go beside it."""
        return {}, {}


def _chunks(pieces: Iterable[str], context: str = "") -> Iterator[tuple[str, str]]:
    for chunk in cut(pieces, _CHUNK_CHARS):
        yield context[-CONTEXT_CHARS:], chunk
        context = chunk


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are UTF-8 bytes, and 256 ends a document."""

    def __init__(self) -> None:
        self.kind, self.eos_id, self.token_bytes = "byte", 256, np.array([1] * 256 + [0])

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


class CharTokenizer(Tokenizer):
    """An id for each of `characters`, then, with `eos`, one that ends a document."""

    def __init__(self, characters: str, eos: bool) -> None:
        self.kind, self.characters, self.eos_id = "char", characters, len(characters) if eos else None
        self.token_bytes = np.array([len(character.encode()) for character in characters] + [0] * eos)
        codes = [ord(character) for character in characters]
        self._ids = np.full(max(codes) + 2, -1, np.int32)  # The last entry stands for all higher codes.
        self._ids[codes] = np.arange(len(codes))

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = [self._ids.take(np.frombuffer(t.encode("utf-32-le"), "<u4"), mode="clip") for t in texts]
        for text, ids in zip(texts, encoded, strict=True):
            if ids.min(initial=0) < 0:
                unknown = text[ids.argmin()]
                raise Error(
                    f"The character {unknown!r} (U+{ord(unknown):04X}) is not among the char tokenizer's "
                    f"{len(self.characters)}. Remove it, or train with data.tokenizer=byte or bpe."
                )
        return encoded

    def _decode(self, ids: list[int]) -> str:
        return "".join(self.characters[number] for number in ids)

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {"characters": self.characters}, {}


class WordTokenizer(Tokenizer):
    """An id for each of `words`, which whitespace separates; then, if asked, `<unk>` and a document's end."""

    def __init__(self, words: Sequence[str], unk: bool, eos: bool) -> None:
        self.kind, self.words = "word", list(words)
        self.unk_id, self.eos_id = len(words) if unk else None, len(words) + unk if eos else None
        self._spellings = self.words + ["<unk>"] * unk
        self.token_bytes = np.array([len(word.encode()) + 1 for word in self._spellings] + [0] * eos)
        self._ids = {word: number for number, word in enumerate(words)}

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = [[self._ids.get(word, self.unk_id) for word in text.split()] for text in texts]
        for text, ids in zip(texts, encoded, strict=True):
            if None in ids:
                raise Error(
                    f"The word {text.split()[ids.index(None)]!r} is not among the word tokenizer's "
                    f"{len(self.words)}. Remove it, or train with data.tokenizer=bpe."
                )
        return [np.array(ids, np.int32) for ids in encoded]

    def _decode(self, ids: list[int]) -> str:
        return " ".join(self._spellings[number] for number in ids)

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {"unk_id": self.unk_id, "words": self.words}, {}


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model: `kind` is `bpe` or `unigram` for those we train, else `sentencepiece`."""

    def __init__(self, proto: bytes, kind: str = "sentencepiece") -> None:
        import sentencepiece

        self.kind, self.proto = kind, proto
        self.processor = model = sentencepiece.SentencePieceProcessor(model_proto=proto)
        self.eos_id = model.eos_id() if model.eos_id() >= 0 else None
        sizes = [len(p.replace(SPACE_MARK, " ").encode()) for p in model.id_to_piece(list(range(len(model))))]
        self.token_bytes = np.array(sizes)
        for number in range(len(model)):
            if model.is_byte(number) or model.is_control(number) or model.is_unknown(number):
                self.token_bytes[number] = model.is_byte(number)
        # SentencePiece would read a literal space mark as a space, so our models spell it in bytes.
        self._mark = np.array([model.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()], np.int32)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._encode_plainly(texts)
        for index, text in enumerate(texts):
            if self.kind != "sentencepiece" and SPACE_MARK in text:
                spans = self._encode_plainly(text.split(SPACE_MARK))
                encoded[index] = np.concatenate([ids for span in spans for ids in (self._mark, span)][1:])
        return encoded

    def _encode_plainly(self, texts: list[str]) -> list[np.ndarray]:
        return self.processor.encode(texts, return_type="numpy", num_threads=1) if texts else []

    def _decode(self, ids: list[int]) -> str:
        return self.processor.decode(ids) if ids else ""

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {}, {"sentencepiece.model": self.proto}


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, which is `backend`; `definition` is its tokenizer.json."""

    def __init__(self, definition: bytes, eos_id: int | None) -> None:
        import tokenizers

        self.kind, self.definition, self.eos_id = "huggingface", definition, eos_id
        self.backend = self._encoder = tokenizers.Tokenizer.from_buffer(definition)
        spec = json.loads(definition)
        added = self.backend.get_added_tokens_decoder()
        if spec["model"].get("unk_id") is not None:
            # A unigram model lists its special tokens among its pieces, where plain text would match them.
            for token in spec["added_tokens"]:
                if token["special"] and spec["model"]["unk_id"] != token["id"] < len(spec["model"]["vocab"]):
                    token["content"] = spec["model"]["vocab"][token["id"]][0] = f" {token['content']}\uffff"
            self._encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._encoder.encode_special_tokens = True
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._gpt2 = gpt2_encoding.gpt2_encoder(spec)

        byte_level = '"ByteLevel"' in json.dumps([spec.get("decoder"), spec.get("pre_tokenizer")])
        suffix_mark = spec["model"].get("continuing_subword_prefix")
        vocabulary = self.backend.get_vocab()
        self.token_bytes = np.zeros(max(vocabulary.values()) + 1, int)
        for piece, number in vocabulary.items():
            if number in added:
                self.token_bytes[number] = 0 if added[number].special else len(piece.encode())
            elif byte_level:
                self.token_bytes[number] = len(piece)
            elif suffix_mark:
                self.token_bytes[number] = len(f" {piece}".removeprefix(f" {suffix_mark}").encode())
            else:
                self.token_bytes[number] = len(_BYTE_PIECE.sub(" ", piece).replace(SPACE_MARK, " ").encode())

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        if self._gpt2 is None:
            return self._encode_plainly(texts)
        suited = list(map(gpt2_encoding.suits, texts))
        fast = iter(self._gpt2(list(itertools.compress(texts, suited))))
        plain = iter(self._encode_plainly([text for text, suits in zip(texts, suited, strict=True) if not suits]))
        return [next(fast if suits else plain) for suits in suited]

    def _encode_plainly(self, texts: list[str]) -> list[np.ndarray]:
        # Even an empty batch would wait its turn in the library's pool of threads.
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        # The array module converts a list of ints faster than NumPy does.
        return [np.frombuffer(array.array("I", encoding.ids), np.int32) for encoding in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {}, {"tokenizer.json": self.definition}

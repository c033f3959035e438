"""Every kind of tokenizer."""

import array
import itertools
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptjax.data.tokenizers import gpt2_encoding
from gptjax.data.tokenizers.base import CONTEXT_CHARS, DESCRIPTION, FORMAT_VERSION, Tokenizer  # noqa: F401  Released here.
from gptjax.data.tokenizers.chat import ChatTemplate, Rendered
from gptjax.system.errors import Error

SPACE_MARK = "\u2581"  # How SentencePiece spells a space.
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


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
                    f"{len(self.characters)}. Remove it, or train from the start with data.tokenizer=byte or bpe."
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
    """A SentencePiece model: `kind` is `bpe` or `unigram` for those we train, else `sentencepiece`.

    `added` are the tokens that follow its own: each one's text, and whether it is special.
    """

    _for_chats: tuple[ChatTemplate, Any] | None = None

    def __init__(self, proto: bytes, kind: str = "sentencepiece", added: Sequence[tuple[str, bool]] = ()) -> None:
        import sentencepiece

        self.kind, self.proto, self.added = kind, proto, added
        self.processor = model = sentencepiece.SentencePieceProcessor(model_proto=self._extended() if added else proto)
        special = [number for number in range(len(model)) if model.is_control(number) or model.is_unknown(number)]
        self.named = {model.id_to_piece(number): number for number in special}
        self.named |= {name: len(model) - len(added) + index for index, (name, _) in enumerate(added)}
        self.eos_id = model.eos_id() if model.eos_id() >= 0 else None
        sizes = [len(p.replace(SPACE_MARK, " ").encode()) for p in model.id_to_piece(list(range(len(model))))]
        self.token_bytes = np.array(sizes)
        for number in range(len(model)):
            if model.is_byte(number) or model.is_control(number) or model.is_unknown(number):
                self.token_bytes[number] = model.is_byte(number)
        # SentencePiece would read a literal space mark as a space, so our models spell it in bytes.
        self._mark = np.array([model.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()], np.int32)

    def parsed(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.proto)  # type: ignore[attr-defined]

    def _extended(self) -> bytes:
        model = self.parsed()
        for name, special in self.added:
            piece = model.pieces.add(piece=name.replace(" ", SPACE_MARK))
            piece.type = piece.CONTROL if special else piece.USER_DEFINED
        return model.SerializeToString()

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._encode_plainly(texts)
        matched = tuple(name for name, special in self.added if not special)
        for index, text in enumerate(texts):
            if text.startswith(matched) and self.processor.id_to_piece(int(encoded[index][0])) == SPACE_MARK:
                encoded[index] = encoded[index][1:]  # transformers marks the start of a text only before a word.
            if self.kind != "sentencepiece" and SPACE_MARK in text:
                spans = self._encode_plainly(text.split(SPACE_MARK))
                encoded[index] = np.concatenate([ids for span in spans for ids in (self._mark, span)][1:])
        return encoded

    def _encode_between(self, texts: list[str]) -> list[np.ndarray]:
        scheme, matched = self.conventions.prefix_scheme, any(not special for _, special in self.added)
        if not (scheme or matched):
            return self._encode(texts)
        if self._for_chats is None or self._for_chats[0] is not self.chat_template:
            self._for_chats = self.chat_template, self._chat_processor()
        for index, text in enumerate(texts):
            prefixed = scheme == "always" or (scheme == "first" and not index)
            texts[index] = " " * (prefixed and text[:1] not in ("", " ", SPACE_MARK)) + text
        return self._for_chats[1].encode(texts, return_type="numpy", num_threads=1)

    def _chat_processor(self) -> Any:
        """It matches no marker. Under a prefix scheme it leaves the text as it is, as transformers then does."""
        model = self.parsed()
        model.ParseFromString(self.processor.serialized_model_proto())
        for piece in (model.pieces[number] for number in self.chat_template.markers.values()):
            piece.type = piece.CONTROL if piece.type == piece.USER_DEFINED else piece.type
        if self.conventions.prefix_scheme:
            model.normalizer_spec.Clear()
            model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        return type(self.processor)(model_proto=model.SerializeToString())

    def _encode_plainly(self, texts: list[str]) -> list[np.ndarray]:
        return self.processor.encode(texts, return_type="numpy", num_threads=1) if texts else []

    def _decode(self, ids: list[int]) -> str:
        return self.processor.decode(ids) if ids else ""

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {"added": self.added} if self.added else {}, {"sentencepiece.model": self.proto}


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, which is `backend`; `definition` is its tokenizer.json."""

    _aliases: tuple[ChatTemplate, Any, dict[int, str], np.ndarray] | None = None

    def __init__(self, definition: bytes, eos_id: int | None) -> None:
        import tokenizers

        self.kind, self.definition, self.eos_id = "huggingface", definition, eos_id
        self.backend = self._encoder = tokenizers.Tokenizer.from_buffer(definition)
        spec = json.loads(definition)
        added = self.backend.get_added_tokens_decoder()
        self.named = {token.content: number for number, token in sorted(added.items())}
        if spec["model"].get("unk_id") is not None:
            # A unigram model lists its special tokens among its pieces, where plain text would match them.
            for token in spec["added_tokens"]:
                if token["special"] and spec["model"]["unk_id"] != token["id"] < len(spec["model"]["vocab"]):
                    token["content"] = spec["model"]["vocab"][token["id"]][0] = f" {token['content']}\uffff"
            self._encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._encoder.encode_special_tokens = True
        for each in (self.backend, self._encoder):
            each.no_truncation()
            each.no_padding()
        if spec["model"].get("dropout"):  # It would split a word differently each time.
            self._encoder.model.dropout = None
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

    def encode_rendered(self, chats: Sequence[Rendered]) -> list[np.ndarray]:
        """The library reads each as a whole, since a marker may swallow spaces, or decide on a prefix space."""
        encoder, aliases, numbers = self._aliased()
        texts = []
        for chat in chats:
            names = [aliases[number] for _, _, number in chat.markers]
            texts.append("".join(itertools.chain(*zip(chat.between(), [*names, ""], strict=True))))
        encodings = encoder.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        return [numbers[np.frombuffer(array.array("I", encoding.ids), np.int32)] for encoding in encodings]

    def _aliased(self) -> tuple[Any, dict[int, str], np.ndarray]:
        """An encoder that knows the markers only by aliases that no text holds; those; and our id for each of its."""
        import tokenizers

        if self._aliases is None or self._aliases[0] is not self.chat_template:
            aliases = {number: uuid.uuid4().hex for number in self.chat_template.markers.values()}
            spec = json.loads(self._encoder.to_str())
            if (scheme := self.conventions.prefix_scheme) and spec["model"].get("byte_fallback"):
                spaces = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
                spec |= {"normalizer": None, "pre_tokenizer": spaces}
            tokens = {token["id"]: token for token in spec["added_tokens"]}
            for number in aliases.keys() & tokens.keys():
                tokens[number]["special"] = True
            encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
            encoder.encode_special_tokens = True
            for number, alias in aliases.items():
                manners = {key: tokens.get(number, {}).get(key, False) for key in ("lstrip", "rstrip")}
                encoder.add_tokens([tokenizers.AddedToken(alias, normalized=False, **manners)])
            places: Any = [encoder.token_to_id(alias) for alias in aliases.values()]
            numbers = np.arange(max([self.vocab_size, *places]) + 1, dtype=np.int32)
            numbers[places] = list(aliases)
            self._aliases = self.chat_template, encoder, aliases, numbers
        return self._aliases[1:]

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)

    def _stored(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {}, {"tokenizer.json": self.definition}

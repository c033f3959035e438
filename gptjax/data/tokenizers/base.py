"""What every tokenizer can do, and its stored form."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gptjax.data.tokenizers.chat import ChatTemplate, Message, Rendered, checked
from gptjax.data.tokenizers.conventions import Conventions
from gptjax.data.tokenizers.cutting import cut
from gptjax.system.checksums import sealed
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, write_atomic, write_json

FORMAT_VERSION = 1
DESCRIPTION = "gptjax_tokenizer.json"

# The libraries slow down, and take hundreds of bytes a character, on long texts.
_CHUNK_CHARS = 8192
CONTEXT_CHARS = 16
# What normalisers fold and vocabularies lack: case, whitespace, accents, compatibility forms and rare scripts.
_PROBE = f"A  b\tc\r\n\n {string.printable[:94]} É \ufb01 \uff21 Жук 龘 ᚠ \U00010000 \U0001f9a4 z"


class Tokenizer:
    """Turns text into ids and back.

    `start_id` comes before each document and `eos_id` after it; each is None where there is no such token.
    `token_bytes` holds the UTF-8 bytes that each token stands for, 0 for special tokens. `named` has the ids of
    the special and added tokens of a library's tokenizer.
    """

    kind: str
    eos_id: int | None
    token_bytes: np.ndarray
    start_id: int | None = None
    named: Mapping[str, int] = {}
    conventions = Conventions()
    _chat: tuple[Any, ChatTemplate] | None = None

    @property
    def vocab_size(self) -> int:
        return len(self.token_bytes)

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end a sample: `eos_id`, those of the model's generation config, and `turn_end_id`."""
        ids = dict.fromkeys([self.eos_id, *self.conventions.end_ids, self.turn_end_id])
        return [number for number in ids if number is not None and 0 <= number < self.vocab_size]

    @property
    def turn_end_id(self) -> int | None:
        """The token with which the chat template ends an assistant's turn, if there is one."""
        with contextlib.suppress(Error):  # A model without a template that works can still be sampled.
            return self.chat_template.turn_end_id
        return None

    @property
    def chat_template(self) -> ChatTemplate:
        """The template, ready to render."""
        source, key = self.conventions.chat_template, (self.conventions, self.start_id, self.eos_id)
        if not source:
            raise Error(
                "This model has no chat template, so it cannot hold a conversation. Tune it on chats, which gives "
                "it one, or let it continue a text with `gptjax sample`."
            )
        if self._chat is None or self._chat[0] != key:
            bounds = {"bos_token": self.start_id, "eos_token": self.eos_id}
            variables = {name: self.spell(number) for name, number in bounds.items() if number is not None}
            special = {self.spell(number): number for number in bounds.values() if number is not None}
            variables |= self.conventions.special_tokens
            special |= {
                name: n for name, n in self.named.items() if not self.token_bytes[n] or name in variables.values()
            }
            added = {name: number for name, number in self.named.items() if name not in special}
            self._chat = key, ChatTemplate(source, variables, special, added)
        return self._chat[1]

    def spell(self, number: int) -> str:
        """A token's text, or its name if it is special."""
        name = next((name for name, each in self.named.items() if each == number), None)
        return name or self.decode([number]) or ("<end>" if number == self.eos_id else f"<{number}>")

    def bound(self, start_id: int | None, eos_id: int | None) -> None:
        """Sets the tokens around each document, while the tokenizer is being loaded."""
        self.start_id, self.eos_id = start_id, eos_id
        if eos_id is not None and eos_id in self.named.values():
            self.token_bytes[eos_id] = 0
        vars(self).pop("fingerprint", None)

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

    def encode_chat(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> list[int]:
        """The ids that transformers' `apply_chat_template` gives, but a message that spells a marker stays text."""
        return self.encode_rendered([self.chat_template.render(checked(messages), add_generation_prompt)])[0].tolist()

    def encode_rendered(self, chats: Sequence[Rendered]) -> list[np.ndarray]:
        """The ids of what the chat template wrote. Threads may call this at once."""
        encoded = []
        for chat in chats:
            ids = self._encode_between(chat.between())
            places, markers = np.cumsum([len(each) for each in ids[:-1]], dtype=int), [n for _, _, n in chat.markers]
            encoded.append(np.insert(np.concatenate(ids, dtype=np.int32, casting="unsafe"), places, markers))
        return encoded

    def _encode_between(self, texts: list[str]) -> list[np.ndarray]:
        """The texts before, between and after a conversation's markers."""
        return self._encode(texts)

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
        description, files = self._described()
        digest = hashlib.sha256(json.dumps([self.kind, self.eos_id, description]).encode())
        for content in files.values():
            digest.update(content)
        return digest.hexdigest()[:32]

    def save(self, folder: PathLike) -> None:
        description, files = self._described()
        for name, content in files.items():
            write_atomic(as_path(folder) / name, content)
        description = {"kind": self.kind, "vocab_size": self.vocab_size, "eos_id": self.eos_id, **description}
        if self.conventions != Conventions():
            description["conventions"] = dataclasses.asdict(self.conventions)
            if not self.conventions.chat_day:  # Earlier versions can then read it.
                del description["conventions"]["chat_day"]
        write_json(as_path(folder) / DESCRIPTION, sealed({"format_version": FORMAT_VERSION, **description}))

    def _described(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        description, files = self._stored()
        return description | ({} if self.start_id is None else {"start_id": self.start_id}), files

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

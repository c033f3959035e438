"""A conversation with a model: its messages, the cache that it keeps between turns, and which turns still fit."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from gptjax.data import Tokenizer
from gptjax.data.tokenizers.chat import Message, checked
from gptjax.inference.continuation import Continuation, pieces
from gptjax.inference.decoding import Decoder
from gptjax.inference.options import check_options
from gptjax.model import Model, Params
from gptjax.system import console
from gptjax.system.errors import require


class Conversation:
    """`messages` may be edited between replies. `cut` says what cut the last one: `max_new_tokens` or `context`."""

    def __init__(self, model: Model, params: Params, tokenizer: Tokenizer, system: str | None = None) -> None:
        self.messages = opening(system)
        self.cut: str | None = None
        self._model, self._params, self._tokenizer = model, params, tokenizer
        self._decoder: Decoder | None = None

    def stream(
        self,
        message: str | Sequence[Message],
        max_new_tokens: int = 512,
        *,
        temperature: float = 0.2,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> Iterator[str]:
        """The reply to the user's text, or to a list of further messages, in pieces as they are made.

        The turn joins `messages` with its first piece. So one that is refused leaves no trace, and one that is broken
        off keeps what was said.
        """
        require(not unknown, f"A chat has no option {', '.join(unknown)}.")
        sampler, stops = check_options(max_new_tokens, temperature, top_k, top_p, stop, seed, repetition_penalty)
        added = checked([{"role": "user", "content": message}] if isinstance(message, str) else message)
        context = self._model.config.context_length
        messages, prompt = fitted(self._tokenizer, context, [*self.messages, *added], max_new_tokens)
        limit = int(min(max_new_tokens, context - len(prompt)))  # To slide on would lose the question.
        decoder = Decoder(self._model, self._params, [prompt], limit, self._tokenizer.end_ids, self._decoder)
        self._decoder, self.cut = decoder, None

        def require_latest() -> None:
            require(self._decoder is decoder, "A later reply has begun, so this one cannot go on. Read each in turn.")

        def reply(text: str = "") -> Iterator[str]:
            require_latest()
            # With no prompt before it, a reply reads as a text of its own, without SentencePiece's leading space.
            for _, piece in pieces(decoder, [Continuation(self._tokenizer, [], stops)], sampler, 0, burst=1):
                text += piece
                self.messages = [*messages, {"role": "assistant", "content": text}]
                if piece:
                    yield piece
                    require_latest()
            if decoder.active[0]:
                self.cut = "max_new_tokens" if limit == max_new_tokens else "context"

        return reply()


def opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def fitted(tokenizer: Tokenizer, context: int, messages: list[Message], limit: int) -> tuple[list[Message], list[int]]:
    """The system message and the latest turns, which leave room for the reply, and their prompt.

    The room is `limit` tokens, up to half of the context. The last turn alone may take all but one token.
    """
    head = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    starts, most = [head, *users[1:]], context - max(1, min(limit, context // 2))

    @functools.cache
    def prompt(start: int) -> list[int]:
        return tokenizer.encode_chat(messages[:head] + messages[start:], add_generation_prompt=True)

    def fits(start: int) -> bool:
        """What is kept has to be prefilled again. So a quarter more goes, but not at the cost of the turn before."""
        return len(prompt(start)) <= (most if start == starts[-2] else most * 3 // 4)

    dropped = 0 if len(prompt(head)) <= most else bisect.bisect(starts[:-1], False, key=fits)
    tokens = prompt(starts[dropped])
    require(
        len(tokens) < context,
        f"With the template{' and the system message' if head else ''}, this message takes {len(tokens):,} tokens. "
        f"The model's context of {context:,} must hold the reply too. Shorten it.",
    )
    if dropped:
        turns = "turn is" if dropped == 1 else f"{dropped:,} turns are"
        console.note(f"The context of {context:,} tokens is full, so the oldest {turns} dropped.")
    return messages[:head] + messages[starts[dropped] :], tokens


def require_chat(tokenizer: Tokenizer, context: int, system: str | None) -> None:
    """Refuses what would fail at every turn, and needs no weights for that."""
    tokens = tokenizer.encode_chat([*opening(system), {"role": "user", "content": ""}], add_generation_prompt=True)
    cause, fix = ("The system message", "Shorten it") if system else ("The chat template", "Use a model with more")
    require(len(tokens) < context, f"{cause} takes {len(tokens):,} tokens, and the context has {context:,}. {fix}.")

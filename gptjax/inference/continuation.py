"""Turns generated tokens into text as they come, in whole characters and up to a stop string."""

from collections.abc import Iterator, Sequence

from gptjax.data import Tokenizer
from gptjax.inference.decoding import Decoder
from gptjax.inference.sampling import Sampler


class Continuation:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        # New tokens are decoded after the last whole characters, since a text's first token may read differently.
        ends = (prompt[-count:] for count in range(1, 9))
        self._known = next((end for end in ends if self._decode(end)[:1] not in "\ufffd"), prompt)
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, tokens: list[int], last: bool = False) -> str:
        """The text that is now certain: not half a character, nor what may become a stop string."""
        released = ""
        for token in tokens:  # One by one, so that the text does not depend on how tokens were grouped.
            self._pending.append(token)
            released += self._release(last=False)
        return released + (self._release(last=True) if last else "")

    def _release(self, last: bool) -> str:
        if self.stopped:
            return ""
        text = self._decode(self._known + self._pending)[len(self._decode(self._known)) :]
        whole = text if last else text.rstrip("\ufffd")
        if len(whole) == len(text):
            self._known = self._pending if self._decode(self._pending) else self._known + self._pending
            self._pending = []
        text = self._held + whole
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if self._pending:
            return ""
        begun = (n for stop in self._stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        certain = len(text) - (0 if last else max(begun, default=0))
        self._held = text[certain:]
        return text[:certain]


def pieces(
    decoder: Decoder, continuations: list[Continuation], sampler: Sampler, first_sample: int, burst: int
) -> Iterator[tuple[int, str]]:
    """Runs the decoder, and yields a row's number with its next text, which may be empty."""
    for news in decoder.run(sampler, first_sample, burst):
        for row, continuation in enumerate(continuations):
            yield row, continuation.add(news[row])
            decoder.active[row] &= not continuation.stopped
    for row, continuation in enumerate(continuations):
        yield row, continuation.add([], last=True)

"""Turns a conversation into ids with the tokenizer's chat template, such that no message can write a marker.

A marker is a token that only the template may write: a special token, or an added one that the template uses. While
the template runs, the characters of a message that could open a marker are swapped for stand-ins. So the markers in
what it writes are its own, however it trims, splits or joins the messages.
"""

import contextlib
import datetime
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gptjax.system.errors import Error, require

Message = Mapping[str, Any]
_STAND_INS = range(0x100000, 0x10FFFE)  # For private use.
_QUESTION, _REPLY = "Zq0question0qZ", "Zq0reply0qZ"
_EXCHANGE = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}]
_PROBE = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "user")]


class Rendered(NamedTuple):
    """A conversation as text. `markers` are the template's own: where each begins and ends, and its id."""

    text: str
    markers: tuple[tuple[int, int, int], ...]
    scored: tuple[tuple[int, int], ...] = ()
    """Where each turn that is learned begins and ends."""

    def between(self) -> list[str]:
        """The texts before, between and after the markers."""
        edges = [0, *(edge for start, end, _ in self.markers for edge in (start, end)), len(self.text)]
        return [self.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def marker_after(self, place: int) -> tuple[int, int, int] | None:
        """The next one, if only whitespace lies before it."""
        marker = next((marker for marker in self.markers if marker[0] >= place), None)
        return marker if marker and not self.text[place : marker[0]].strip() else None


class ChatTemplate:
    """`variables` are such as `eos_token`; `special` and `added` give the ids of the tokens of either kind."""

    def __init__(self, source: str, variables: dict[str, Any], special: dict[str, int], added: dict[str, int]) -> None:
        self.source, self.variables = source, variables
        turns = ""
        for messages in (_PROBE, _PROBE[1:]) if added else ():
            with contextlib.suppress(Error):  # Some refuse a system message. Other failures show at the first use.
                turns += self.text(messages)
        # Other added tokens, such as words and runs of spaces, are vocabulary like any other.
        added = {name: number for name, number in added.items() if re.search(r"[^\w\s]", name)}
        self.markers = special | {name: number for name, number in added.items() if name in source or name in turns}
        self._marker = _any_of(self.markers)
        self._openers = sorted({name.lstrip()[:1] for name in self.markers} - {""})
        # What marks no turn is the assistant's to write, such as <think>.
        own = [name for name in self.markers if name not in special and name not in turns]
        self._assistants = _any_of(own)

    @functools.cached_property
    def turn_end_id(self) -> int | None:
        """The marker that follows an assistant's text."""
        chat = self.render(_EXCHANGE)
        marker = chat.marker_after(chat.text.rfind(_REPLY) + len(_REPLY))
        return marker[2] if marker and _REPLY in chat.text else None

    @functools.cached_property
    def fingerprint(self) -> str:
        used = sorted((name, value) for name, value in self.variables.items() if name in self.source)
        return hashlib.sha256(repr([self.source, used]).encode()).hexdigest()[:32]

    @functools.cached_property
    def _header(self) -> str:
        """What the template writes before a reply. What follows it there is the model's to write."""
        given = ((_EXCHANGE, False), (_EXCHANGE[:1], True), (_EXCHANGE[:1], False))
        answered, prompted, asked = (self.text(*each).rpartition(_QUESTION)[2] for each in given)
        if prompted == asked:  # As with [INST], the end of a question is all the prompt there is.
            return answered.partition(_REPLY)[0].rstrip(" ")
        shared = os.path.commonprefix([answered, prompted])  # noqa: RUF071  They are no paths.
        return shared.removeprefix(asked) or shared

    def text(self, messages: Sequence[Message], add_generation_prompt: bool = False, day: str | None = None) -> str:
        """Just what the template writes. It takes `day` for the date, if that is given."""
        from gptjax.data.tokenizers import sandbox

        given = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        now = datetime.datetime.fromisoformat(day) if day else datetime.datetime.now()
        return sandbox.render(self.source, **self.variables, **given, strftime_now=now.strftime)

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool = False, day: str | None = None
    ) -> Rendered:
        """The text, and which markers in it are the template's."""
        whole = "".join(_strings(messages))
        try:
            whole.encode()
        except UnicodeEncodeError as error:
            raise Error(f"A message holds {whole[error.start]!r}, which is not Unicode. Remove it.") from None
        openers = [opener for opener in self._openers if opener in whole]
        hide = dict(zip(map(ord, openers), self._unused(whole), strict=False))
        show = {code: opener for opener, code in hide.items()}

        def hidden(pattern: re.Pattern[str]) -> list[Message]:
            def swap(match: re.Match[str], own: bool) -> str:
                return match[0] if own and self._assistants.fullmatch(match[0]) else match[0].translate(hide)

            return [
                _mapped(
                    message, lambda text, own=message["role"] == "assistant": pattern.sub(lambda m: swap(m, own), text)
                )
                for message in messages
            ]

        spelled = hidden(self._marker) if openers else messages
        text = self.text(spelled, add_generation_prompt, day)
        if openers and (wary := hidden(re.compile(f"{self._marker.pattern}|{_any_of(openers).pattern}"))) != spelled:
            # Parts of a marker may meet. But a template that looks for such characters has to see them.
            safer = self.text(wary, add_generation_prompt, day)
            text = safer if safer.translate(show) == text.translate(show) else text
        require(
            text, "The chat template writes nothing. Repair the model's chat_template.jinja or tokenizer_config.json."
        )
        markers = tuple([(*match.span(), self.markers[match[0]]) for match in self._marker.finditer(text)])
        return Rendered(text.translate(show) if show else text, markers)

    def render_scored(self, messages: Sequence[Message], scored: Sequence[bool], day: str | None) -> Rendered:
        """With where each of the `scored` messages lies, from after its header to after its end token.

        A template may move, trim and rewrite messages. So it runs once more, with a sign at the end of each.
        """
        chat = self.render(messages, day=day)
        reply, other = map(chr, itertools.islice(self._unused(chat.text), 2))
        signed, replies, count = [], [], 0
        for message, is_reply in zip(messages, scored, strict=True):
            body = (content := message["content"]).rstrip()
            sign = "" if not body else reply if is_reply else other
            signed.append({**message, "content": body + sign + content[len(body) :]})
            replies += [body.lstrip()] * is_reply
            count += bool(sign)
        pieces = re.split(f"([{reply}{other}])", self.render(signed, day=day).text)
        if "".join(pieces[::2]) != chat.text or len(pieces) <= 2 * count or pieces.count(reply) != len(replies):
            # Mistral's templates since v0.3 write the system's message only into a question that comes last.
            lost = any(each["role"] == "system" and each["content"].strip() not in chat.text for each in messages)
            raise Error(
                "The chat template leaves out the system's message. Put its text at the start of the user's turn."
                if lost
                else "The chat template leaves out or rewrites a turn of this conversation, so it is not plain what "
                "to score."
            )
        spans: list[tuple[int, int]] = []
        end = 0
        for piece, sign in zip(pieces[:-1:2], pieces[1::2], strict=True):
            start, end = end, end + len(piece)
            if sign == reply:
                marker = chat.marker_after(end)
                spans.append((start + self._reply_start(piece, replies[len(spans)]), marker[1] if marker else end))
        return chat._replace(scored=tuple(spans))

    def _reply_start(self, piece: str, reply: str) -> int:
        """In the text between the end of one message and the end of a reply."""
        if piece.endswith(reply):
            own = len(piece) - len(reply)
            at = piece.rfind(self._header, 0, own)
            return own if at < 0 else at + len(self._header)
        require(self._header in piece, "The chat template rewrites a reply, so it is not plain where that begins.")
        return piece.index(self._header) + len(self._header)

    def _unused(self, text: str) -> Iterator[int]:
        return (code for code in _STAND_INS if chr(code) not in text and chr(code) not in self.source)


def checked(messages: Iterable[Message]) -> list[Message]:
    """As templates expect them: without the keys that are null."""
    form = 'A conversation is a list of messages such as {"role": "user", "content": "Hello"}'
    require(isinstance(messages, list | tuple) and messages, f"{form}, not {str(messages)[:80]!r}.")
    for message in messages:
        fits = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        require(
            fits and (isinstance(message.get("content"), str) or message.get("tool_calls")),
            f"{form}, but this one holds {str(message)[:80]}.",
        )
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return itertools.chain.from_iterable([each] if isinstance(each, str) else _strings(each) for each in value)
    return []


def _mapped(value: Any, change: Callable[..., str]) -> Any:
    if isinstance(value, Mapping):
        return {_mapped(key, change): _mapped(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, str) else value

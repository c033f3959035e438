"""Readies a tokenizer to learn from chats, and finds the tokens of a conversation that are scored."""

import bisect
import copy
import dataclasses
import datetime
import json
from collections.abc import Sequence

import numpy as np

from gptjax.data.tokenizers.base import Tokenizer
from gptjax.data.tokenizers.chat import Rendered
from gptjax.system.errors import Error

SIMPLE_NOTE = (
    "The tokenizer came without a chat template, so it has a simple one: each turn is its role on a line, such as "
    '"User:", its text, and the end token.'
)


def for_chats(tokenizer: Tokenizer, day: str | None = None) -> Tokenizer:
    """Its equal with a template, and with the end of a turn among the tokens at which other tools stop.

    A template that writes the date keeps to one from now on: `day`, or the one that it has, or today.
    """
    ready = copy.copy(tokenizer)
    if not tokenizer.conventions.chat_template:
        if tokenizer.eos_id is None:
            fix = "Choose one that has, such as data.tokenizer=bpe, or a model with such a tokenizer"
            if tokenizer.named:
                fix = f"Set --config.data.end_token to a special token, such as {next(iter(tokenizer.named))!r}"
            raise Error(f"The tokenizer has no end token, so a model could not end its turn in a chat. {fix}.")
        ready.conventions = ready.conventions.with_template(_simple_template(tokenizer))
    if (end := ready.chat_template.turn_end_id) is None:
        raise Error(
            "The chat template ends the assistant's turn with no special token, so a model could not learn to stop. "
            "Write {{ eos_token }} there, in the model's chat_template.jinja or tokenizer_config.json."
        )
    if end not in ready.conventions.end_ids and (ready.conventions.end_ids or end != ready.eos_id):
        ready.conventions = ready.conventions.stopping_at(ready.end_ids)
    if "strftime_now" in ready.chat_template.source:
        day = day or ready.conventions.chat_day or datetime.date.today().isoformat()
        ready.conventions = dataclasses.replace(ready.conventions, chat_day=day)
    return ready


def has_own_template(tokenizer: Tokenizer) -> bool:
    return (tokenizer.conventions.chat_template or None) not in (None, _simple_template(tokenizer))


def _simple_template(tokenizer: Tokenizer) -> str:
    """It needs no new token. Only the end token closes a turn, and no message can spell that."""

    def written(number: int | None, variable: str) -> str:
        """A name that the vocabulary fixes is spelled out, since a model's settings may lack the variable."""
        name = next((name for name, each in tokenizer.named.items() if each == number), None)
        return "" if number is None else "{{ " + (json.dumps(name, ensure_ascii=False) if name else variable) + " }}"

    return (
        written(tokenizer.start_id, "bos_token")
        + "{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
        + written(tokenizer.eos_id, "eos_token")
        + "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
    )


def encode_scored(tokenizer: Tokenizer, chats: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids of each conversation, and whether each is scored. A token that joins a header to its reply is."""
    # The tokens before a place are those up to the last marker, and those of the text from there. That text is
    # mostly the same header, which is encoded once.
    leads = [[_lead(chat, place) for span in chat.scored for place in span] for chat in chats]
    distinct = list(dict.fromkeys(lead for each in leads for _, lead in each))
    encoded = {lead: ids.tolist() for lead, ids in zip(distinct, tokenizer.encode_rendered(distinct), strict=True)}
    found = []
    for chat, ids, own in zip(chats, tokenizer.encode_rendered(chats), leads, strict=True):
        listed, places, edges = ids.tolist(), [-1], []
        for _, _, number in chat.markers:
            places.append(listed.index(number, places[-1] + 1))
        for markers, lead in own:
            start = max(places[markers], 0)
            edges.append(start + _covered(encoded[lead], listed[start:], tokenizer))
        scored = np.zeros(len(ids), bool)
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            scored[max(start, 1) : stop] = True  # Nothing predicts the first.
        found.append((ids, scored))
    return found


def _covered(lead: list[int], ids: list[int], tokenizer: Tokenizer) -> int:
    """How many of the first `ids` lie within a text that alone gives `lead`. What follows may split its end anew."""
    same = next((at for at, (one, other) in enumerate(zip(lead, ids, strict=False)) if one != other), len(lead))
    left = tokenizer.token_bytes[lead[same:]].sum()
    while left and same < len(ids) and 0 < (size := tokenizer.token_bytes[ids[same]]) <= left:
        left, same = left - size, same + 1
    return same


def _lead(chat: Rendered, place: int) -> tuple[int, Rendered]:
    """How many markers end by this place, and the text up to it from the last of those."""
    if not (count := bisect.bisect_right(chat.markers, place, key=lambda marker: marker[1])):
        return 0, Rendered(chat.text[:place], ())
    start, end, number = chat.markers[count - 1]
    return count, Rendered(chat.text[start:place], ((0, end - start, number),))

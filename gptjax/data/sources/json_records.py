"""Streams the records of JSON Lines, of arrays, and of an object around its list of records."""

import io
import itertools
import json
import re
from typing import Any

from gptjax.config.data import DataConfig
from gptjax.data.sources import records
from gptjax.data.sources.chats import CHAT_NAMES, holds_turns, is_chat, is_turn
from gptjax.data.sources.choosing import TEXT_NAMES
from gptjax.data.sources.decoding import READ_CHARS
from gptjax.data.sources.fields import Numeral, plain
from gptjax.data.sources.records import TOO_DEEP, TOO_LONG, Broken, Choose, Records, Values

LONGEST_WHOLE_WRAPPER = 1 << 22
# ijson would refuse the NaN that Python writes, and would turn half of a surrogate pair into other text.
_JSON = json.JSONDecoder(strict=False, parse_float=Numeral)
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPER = re.compile(r'\{[^\[]*"\s*:\s*(?=\[\s*\{)')  # Up to its first list, if that holds objects.


def json_records(stream: io.TextIOWrapper, start: str, named_json: bool, choose: Choose, data: DataConfig) -> Records:
    """`start`, the file's first characters, tells JSON Lines from JSON that spans lines."""
    start = start.lstrip()
    spans_lines = re.match(r"\[|\{\s*\n", start) or (named_json and re.match(r"[^\n]*[,\[{:]\s*\n", start))
    opening = _opening(start, data)
    if spans_lines or (opening and named_json and "\n" not in start):
        values = _json_values(stream, opening)
    else:
        values = records.bounded(_json_lines(stream))
    return records.object_records(_as_chats(_unwrapped(values, data), data), choose, data)


def _opening(start: str, data: DataConfig) -> str:
    """What stands before the list, in a file that may be one object around its records."""
    if data.reading_rules == 1 or not (match := _WRAPPER.match(start)):
        return ""
    try:
        outer = _JSON.decode(match[0] + "[]}")
    except (ValueError, RecursionError):  # The list lies deeper.
        return ""
    return "" if _is_record(outer, {}, data) else match[0]


def _json_lines(stream: io.TextIOWrapper) -> Values:
    for number, line in enumerate(records.lines_of(stream), 1):
        line = line.lstrip("\ufeff")  # Joined files have a mark each.
        if line and not line.isspace():
            try:
                yield number, _JSON.decode(line)
            except ValueError as error:
                yield number, Broken(f"not valid JSON ({getattr(error, 'msg', error)})")
            except RecursionError:
                yield number, Broken(TOO_DEEP)


def _json_values(stream: io.TextIOWrapper, opening: str) -> Values:
    """The elements of arrays, or objects that span lines. A long object is entered, if it has an `opening`."""
    text, at, line, ended = "", 0, 1, False
    in_array = after_value = entered = False
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        at, line, symbol = start, line + text.count("\n", at, start), text[start : start + 1]
        if symbol and symbol in ("[" if not in_array else "]," if after_value else "]"):
            at, in_array, after_value = at + 1, symbol != "]", False
            if entered and not in_array:  # What remains of the object is read as one of its own.
                text, at = '{"": 0' + text[at:], 0
            continue
        if not symbol and ended and not in_array:
            return
        try:
            if in_array and after_value:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            value, end = _JSON.raw_decode(text, at)
        except RecursionError:
            yield line, Broken(TOO_DEEP, skippable=False)
            return
        except ValueError as error:
            problem, where = getattr(error, "msg", str(error)), getattr(error, "pos", at)
            if ended or not (problem.startswith("Unterminated") or where > len(text) - 16):
                line += text.count("\n", at, where)
                yield line, Broken(f"not valid JSON ({problem}). Correct the file", skippable=False)
                return
            if opening and len(text) - at > LONGEST_WHOLE_WRAPPER:
                at, line, opening, entered = at + len(opening), line + opening.count("\n"), "", True
                continue
            if len(text) - at > records.MAX_RECORD_CHARS:
                yield line, Broken(TOO_LONG, skippable=False)
                return
            more = stream.read(max(READ_CHARS, len(text) - at))
            text, at, ended = text[at:] + more, 0, not more
        else:
            if in_array or not entered:
                yield line, value
            elif "text" in value or any(cell and isinstance(cell, list) for cell in value.values()):
                yield line, Broken("more follows the list of records. Save them as JSON Lines", skippable=False)
            at, line, after_value = end, line + text.count("\n", at, end), True
            opening, entered = "", entered and in_array


def _unwrapped(values: Values, data: DataConfig) -> Values:
    """Opens a file that is one object around its list of records, as in {"data": [...]}."""
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(wrapper := first[0][1], dict):
        lists = [value for value in wrapper.values() if isinstance(value, list) and value]
        if len(lists) == 1 and isinstance(lists[0][0], dict) and not _is_record(wrapper, lists[0][0], data):
            return ((first[0][0], record) for record in lists[0])
    return itertools.chain(first, values)


def _as_chats(values: Values, data: DataConfig) -> Values:
    """Makes a record of each bare list of turns, in a file that begins with one."""
    first = list(itertools.islice(values, 1))
    start: Any = first[0][1] if first else None
    values, name = itertools.chain(first, values), CHAT_NAMES[0]
    if data.reading_rules == 1 or data.has_prompts or data.text_field not in (None, name):
        return values
    # A list on a line of its own has been opened as an array. Its `content` is text, unless chats are asked for.
    if is_turn(start) and (data.text_field or not any(plain(key) in TEXT_NAMES for key in start)):
        lines = ((number, [turn for _, turn in line]) for number, line in itertools.groupby(values, lambda v: v[0]))
        return ((number, turns[-1] if isinstance(turns[-1], Broken) else {name: turns}) for number, turns in lines)
    if holds_turns(start):
        return ((number, {name: value} if isinstance(value, list) else value) for number, value in values)
    return values


def _is_record(outer: dict[str, Any], inner: dict[str, Any], data: DataConfig) -> bool:
    keys, text = [key.casefold() for key in outer], (data.text_field or "text").casefold()
    if text in keys or data.reading_rules == 1:
        return text in keys
    named = [name for name in (data.text_field, *(name for _, name in data.prompt_parts)) if name]
    starts = {name.partition(".")[0] for name in named if name not in inner}
    one_chat = is_chat(outer) and ("role" in inner or "value" in inner)  # A messenger's export is a list of texts.
    return one_chat or any(start in outer and start not in inner for start in starts)

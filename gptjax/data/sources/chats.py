"""Takes a conversation out of a record, in OpenAI's form or in ShareGPT's."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gptjax.data.sources.fields import Fields, Path, Unfit, is_list, is_string, plain

CHAT_NAMES = ("messages", "conversations")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")
_PASSED_ON = ("name", "reasoning_content")  # Some templates write these.
_NO_TOOLS = "tools and their calls cannot be trained on. Write them out as text in the turns"


class Chat(NamedTuple):
    messages: list[dict[str, str]]
    scored: list[bool]
    """For each message."""
    place: str = ""
    """Its file and line."""

    @property
    def text(self) -> str:
        """What a new tokenizer learns from, and what decides the split."""
        return "\n".join([f"{each['role'].capitalize()}:\n{each['content']}" for each in self.messages])


def is_chat(record: dict[str, Any]) -> bool:
    return any(plain(name) in CHAT_NAMES and is_list(value) for name, value in record.items())


def is_turn(value: Any) -> bool:
    keys = set(map(plain, value)) if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def holds_turns(value: Any) -> bool:
    return is_list(value) and any(map(is_turn, value))


class ChatSelection:
    """The columns of a file of chats. Unless `column` was `named`, a record may have either usual name."""

    def __init__(self, column: str, named: bool, names: list[str], every: Iterable[Path]) -> None:
        self._homes = (plain(column),) if named else CHAT_NAMES
        self.columns = [name for name in names if plain(name) in (*self._homes, "system", *_TOOL_KEYS)]
        left_out = dict.fromkeys(path[0] for path in every if path[0] not in self.columns)
        self.fields = Fields(column, (), tuple(left_out))

    def chat(self, record: dict[str, Any], encoding: str) -> Chat:
        cells = _present(record)
        found = [cells[name] for name in self._homes if name in cells]
        if len(found) != 1 or not is_list(found[0]):
            raise Unfit(f"the record should have one list of turns, called {self.fields.text!r}")
        if _uses_tools(cells):
            raise Unfit(_NO_TOOLS)
        turns = [_turn(turn, number, encoding) for number, turn in enumerate(found[0], 1)]
        if not any(scored for _, scored in turns):
            muted = any(message["role"] == "assistant" for message, _ in turns)
            raise Unfit(f"the conversation has no assistant turn{' of weight 1' * muted}, so nothing in it is scored")
        system = _text(cells.get("system", ""), "the field 'system'", encoding)
        if system and turns[0][0] != (first := {"role": "system", "content": system}):
            turns.insert(0, (first, False))
        return Chat([message for message, _ in turns], [scored for _, scored in turns])


def _present(record: dict[str, Any]) -> dict[str, Any]:
    """A table gives every record all the keys that any has, as nulls."""
    return {plain(key): value for key, value in record.items() if value is not None}


def _uses_tools(cells: dict[str, Any]) -> bool:
    return any(str(cells[key]) not in ("", "[]") for key in _TOOL_KEYS if key in cells)


def _turn(turn: Any, number: int, encoding: str) -> tuple[dict[str, str], bool]:
    cells, what = _present(turn) if isinstance(turn, dict) else {}, f"turn {number}"
    if (given := cells.get("role", cells.get("from"))) is None:
        raise Unfit(f"{what} should be an object with 'role' and 'content', or with 'from' and 'value'")
    name = plain(_text(given, f"the role of {what}", encoding))
    if name in _TOOL_ROLES or _uses_tools(cells):
        raise Unfit(f"{what} uses a tool, but {_NO_TOOLS}")
    if name not in _ROLES:
        raise Unfit(f"{what} has the unknown role {given[:60]!r}. Use system, user or assistant")
    if (weight := str(cells.get("weight", 1))) not in ("0", "1", "0.0", "1.0", "False", "True"):
        raise Unfit(f"{what} has the weight {weight[:60]}. Use 1 to score it, or 0 not to")
    content: Any = cells.get("content", cells.get("value"))
    parts = [_part(part) for part in content] if is_list(content) else [content]
    message = {"role": _ROLES[name], "content": "".join([_text(part, what, encoding) for part in parts])}
    message |= {key: _text(cells[key], f"the {key} of {what}", encoding) for key in _PASSED_ON if key in cells}
    return message, message["role"] == "assistant" and weight not in ("0", "0.0", "False")


def _part(part: Any) -> Any:
    is_text = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    return part.get("text") if is_text else part


def _text(value: Any, what: str, encoding: str) -> str:
    if not is_string(value):
        raise Unfit(f"{what} holds {'nothing' if value is None else str(value)[:60]}, where text should be")
    return value if isinstance(value, str) else value.decode(encoding, errors="surrogateescape")

"""Takes the text and the prompt out of a record, however deep they lie."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gptjax.config.data import DataConfig

Path = tuple[str, ...]
"""The keys that lead to a field. Lists on the way have no part in it."""

SAMPLED = 16


class Fields(NamedTuple):
    """What is taken from a file's records, by dotted names."""

    text: str
    prompt: tuple[str, ...]
    left_out: tuple[str, ...]


class Numeral(str):
    """A number, as its file spells it."""


class Unfit(Exception):
    """Says what is wrong with a record."""


def plain(name: str) -> str:
    return name.strip().casefold()


def is_string(value: Any) -> bool:
    return isinstance(value, str | bytes) and not isinstance(value, Numeral)


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def survey(records: Iterable[dict[str, Any]]) -> dict[Path, list[Any]]:
    """Some values of each innermost field. It has none if it is always null or an empty list."""
    found: dict[Path, list[Any]] = collections.defaultdict(list)

    def visit(node: Any, path: Path) -> None:
        if isinstance(node, dict) and node:
            for key, child in node.items():
                visit(child, (*path, key))
        elif is_list(node) and len(node):
            for child in node[:SAMPLED]:
                visit(child, path)
        elif path:
            found[path] += [] if node is None or isinstance(node, dict) or is_list(node) else [node]

    for record in records:
        visit(record, ())
    parents = {path[:depth] for path in found for depth in range(len(path))}
    return {path: values for path, values in found.items() if values or path not in parents}


class Selection:
    """The fields that were chosen for a file. `prompts` has the path of each name in the prompt."""

    def __init__(self, text: Path, prompts: dict[str, Path], every: Iterable[Path], data: DataConfig) -> None:
        self._text, self._prompts, self._parts = text, prompts, data.prompt_parts
        self._first_rules, self._named = data.reading_rules == 1, bool(data.text_field)
        used = [text, *prompts.values()]
        self.columns = list(dict.fromkeys(path[0] for path in used))
        self._flat = all(len(path) == 1 for path in used)
        left_out = tuple(".".join(path) for path in every if path not in used)
        self.fields = Fields(".".join(text), tuple(map(".".join, prompts.values())), left_out)

    def examples(self, record: dict[str, Any], encoding: str) -> list[tuple[str, str]]:
        """The text and the prompt of each document in a record. Bytes are in `encoding`."""
        if self._flat and type(text := record.get(self._text[0])) is str:  # Most records, at twice the speed.
            prompt = ""
            for literal, name in self._parts:
                if type(cell := record.get(self._prompts[name][0]) if name else "") is not str:
                    break
                prompt += literal + cell
            else:
                return [(text, prompt)]
        if any(path[0] in record for path in self._prompts.values()):  # Its other parts are then as if null.
            record = {path[0]: None for path in self._prompts.values() if path[0] != self._text[0]} | record
        for column in self.columns:
            # A list is many documents only where the user has asked for that field.
            if (self._first_rules or (column == self._text[0] and not self._named)) and is_list(record.get(column)):
                raise Unfit("found list, not text. Check data.text_field")
        return [
            (self._as_text(text, encoding), self._prompt(values, encoding))
            for text, values in _walk(record, self._text, self._prompts)
        ]

    def _prompt(self, values: dict[str, list[Any]], encoding: str) -> str:
        texts = {name: "\n".join([self._as_text(value, encoding) for value in found]) for name, found in values.items()}
        return "".join([literal + texts.get(name or "", "") for literal, name in self._parts])

    def _as_text(self, value: Any, encoding: str) -> str:
        if is_string(value):
            return value if isinstance(value, str) else value.decode(encoding, errors="surrogateescape")
        if value is not None and (self._first_rules or isinstance(value, dict | tuple)):
            raise Unfit(f"found {type(value).__name__}, not text. Check data.text_field")
        if value is None or value != value:  # NaN is how pandas writes a missing value.
            return ""
        return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def _walk(node: Any, text: Path, prompts: dict[str, Path]) -> list[tuple[Any, dict[str, list[Any]]]]:
    """Each value at `text`, with the prompts' values from the same elements of the lists that lead to both."""
    if is_list(node):
        return [example for child in node for example in _walk(child, text, prompts)]
    if not text or node is None:
        return [(node, {})]
    if not isinstance(node, dict) or text[0] not in node:
        keys = ", ".join(repr(key[:60]) for key in list(node)[:40]) if isinstance(node, dict) else ""
        raise Unfit(f"the record has no {text[0]!r}" + (f", only {keys}" if keys else ""))
    along = {name: path[1:] for name, path in prompts.items() if path[0] == text[0] and path[1:]}
    examples = _walk(node[text[0]], text[1:], along)
    for name in [name for name in prompts if name not in along]:
        values = [value for value, _ in _walk(node, prompts[name], {})]
        side_by_side = len(values) > 1 and len(examples) > 1  # As `datasets` and TFDS store a list of records.
        if side_by_side and len(values) != len(examples):
            raise Unfit(f"it is not plain which of {len(values)} values of {name!r} go with {len(examples)} texts")
        for index, (_, found) in enumerate(examples):
            found[name] = [values[index]] if side_by_side else values
    return examples

"""Chooses the fields of a file's records: those that are named, or a safe guess. Otherwise it lists them."""

import re
import shlex
from typing import Any, NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.sources.chats import CHAT_NAMES, ChatSelection, holds_turns, is_chat, is_turn
from gptjax.data.sources.fields import Path, Selection, is_list, is_string, plain, survey
from gptjax.system.errors import Error

TEXT_NAMES = ("text", "content", "contents", "body", "document", "article", "story")
ANSWER_NAMES = ("answer", "response", "completion", "output", "target")
# In the order in which they make up a prompt.
_PROMPT_NAMES = (
    *("system_prompt", "instruction", "context", "passage", "prompt", "problem", "question", "query", "input"),
    *("choices", "options"),
)
_LABEL = re.compile(r"(.*[_ .-])?(id|uid|uuid|guid|url|path|file|filename|hash|key|date|timestamp)")
_MOST_LISTED = 40


class Table(NamedTuple):
    """What the start of a file shows of its records."""

    names: list[str]
    textual: list[str]
    """Those of the names that are known to hold strings."""
    records: list[dict[str, Any]]
    hint: str = ""
    """One more way to read the file."""


def flags(**settings: str) -> str:
    """As they can be pasted into a shell."""
    return " ".join(f"--config.data.{key}={shlex.quote(value)}" for key, value in settings.items())


def choose(place: str, table: Table, data: DataConfig) -> tuple[Selection | ChatSelection, list[str]]:
    """With notes for the user."""
    chooser = _Chooser(place, table, data)
    if column := chooser.chat_column():
        selection = ChatSelection(column, bool(data.text_field), table.names, chooser.values)
        return selection, ["These are chats, of which only the assistant's turns and their end token are scored."]
    prompts = {name: chooser.named(name) for _, name in data.prompt_parts if name}
    text = chooser.named(data.text_field) if data.text_field else chooser.guess(list(prompts.values()))
    notes = []
    if data.prompt_field and data.reading_rules > 1:
        parts = chooser.prompt_for(text, *prompts.values())
        if more := [repr(".".join(path)) for path in parts if path not in prompts.values()]:
            problem = f"data.prompt_field leaves {', '.join(more)} of {place} out of the prompt."
            advice = f"To keep it, give in its place: {_pair(text, parts)}"
            if not data.text_field:
                raise chooser.refusal(problem, advice, f"To leave it out, add: {flags(text_field='.'.join(text))}")
            notes.append(f"{problem} {advice}")
    return Selection(text, prompts, chooser.values, data), notes


def doubt(place: str, table: Table, data: DataConfig) -> str | None:
    """Of bare lists of turns. Their `content` passes for a text's field, and stored runs have read it so."""
    if data.reading_rules == 1 or data.text_field or data.has_prompts or not table.records:
        return None
    if not all(is_turn(record) and "content" in map(plain, record) for record in table.records):
        return None
    return (
        f'{place} holds turns of chats without {{"messages": ...}} around them. If each line is a conversation, '
        f"add {flags(text_field=CHAT_NAMES[0])}. To take each turn as a text of its own, add "
        f"{flags(text_field='content')}."
    )


class _Chooser:
    def __init__(self, place: str, table: Table, data: DataConfig) -> None:
        self.place, self.table, self.data = place, table, data
        self.values = survey(table.records)
        shown = {path[0] for path in self.values}
        self.values |= {(name,): [] for name in table.names if name not in shown}

    def chat_column(self) -> str | None:
        """The one that is named, if it holds turns, or else one with a usual name, if none has a text's."""
        data, names = self.data, self.table.names
        has_text = not data.text_field and any(plain(name) in TEXT_NAMES for name in names)
        if data.reading_rules == 1 or data.has_prompts or has_text:
            return None
        wanted = [
            name for name in names if plain(name) in ([plain(data.text_field)] if data.text_field else CHAT_NAMES)
        ]
        return next((name for name in wanted if any(holds_turns(each.get(name)) for each in self.table.records)), None)

    def named(self, wanted: str) -> Path:
        """A column of that very name comes before a nested field, and an exact spelling before another."""
        columns = [(name,) for name in self.table.names]
        inner = [path for path in self.values if path[1:]]
        for spelling in (str, plain):
            for paths in (columns, inner):
                found = [path for path in paths if spelling(".".join(path)) == spelling(wanted)]
                if len(found) > 1:
                    raise self.refusal(f"{self.place} has more than one field {wanted!r}. Rename one.")
                if found and (found[0] in self.values or not any(path[:1] == found[0] for path in inner)):
                    return found[0]
        for path, values in self.values.items():  # The first records may not show what a list holds.
            if not values and wanted.startswith(start := ".".join(path) + "."):
                return (*path, *wanted.removeprefix(start).split("."))
        raise self.refusal(f"{self.place} has no field {wanted!r} that holds text.", *self._advice())

    def guess(self, prompts: list[Path]) -> Path:
        table, first_rules = self.table, self.data.reading_rules == 1
        names = [name for name in table.names if (name,) not in prompts]
        for usual in [ANSWER_NAMES] * bool(prompts) + [("text",), TEXT_NAMES]:
            if found := [name for name in names if plain(name) in usual]:
                safe = len(found) == 1 and (first_rules or not self._is_nested(found[0]))
                break
        else:
            if not first_rules and any(map(is_chat, table.records)):
                raise self.refusal(
                    f"{self.place} holds conversations, but not as chats are read.",
                    "A chat's turns have 'role' and 'content', or 'from' and 'value', and it takes no prompt.",
                    f"To take each turn as a document of its own, add: {flags(text_field='.'.join(self._likeliest()))}",
                )
            found = [name for name in names if name in table.textual]
            safe = len(found) == 1 and (first_rules or self._stands_alone(found[0], names))
        if not safe and prompts:
            answer = flags(text_field=".".join(self._likeliest(*prompts)))
            problem = f"It is not plain which field of {self.place} holds the answers."
            raise self.refusal(problem, f"Name it, as in: {answer}")
        if not safe:
            raise self.refusal(f"It is not plain which field of {self.place} holds the text.", *self._advice())
        return (found[0],)

    def _is_nested(self, name: str) -> bool:
        cells = [record[name] for record in self.table.records if record.get(name) is not None]
        return bool(cells) and all(isinstance(cell, dict) or is_list(cell) for cell in cells)

    def _stands_alone(self, name: str, names: list[str]) -> bool:
        """Whether the only column of strings is the text, and not the label or the question of something else."""
        others = [path for path in self.values if path[0] in names and path != (name,)]
        if others and (plain(name) in _PROMPT_NAMES or _LABEL.fullmatch(plain(name))):
            return False
        for path in others:  # The text may be tokenized already, or missing from the first records.
            if path[-1] == "input_ids" or (not self.values[path] and plain(path[-1]).endswith(TEXT_NAMES)):
                return False
        return not any(map(_is_answer, others)) and 2 * sum(map(self._size, others)) <= self._size((name,))

    def _size(self, path: Path) -> int:
        if not path[1:] and path[0] not in self.table.textual and not self._is_nested(path[0]):
            return 0  # A CSV file's numbers are strings too.
        return sum(len(value) for value in self.values.get(path, ()) if is_string(value))

    def _likeliest(self, *taken: Path) -> Path:
        """The text, or beside the fields of a prompt, the answer."""

        def merit(path: Path) -> tuple[bool, bool, bool, int]:
            answers = bool(taken) and _is_answer(path)
            return path not in taken, not _LABEL.fullmatch(plain(path[-1])), answers, self._size(path)

        return max(self.values, key=merit)

    def prompt_for(self, text: Path, *given: Path) -> list[Path]:
        """With the fields whose names say that they belong in a prompt."""
        usual = [path for name in _PROMPT_NAMES for path in self.values if plain(path[-1]) == name and path != text]
        return [path for path in given if path not in usual] + usual

    def _advice(self) -> list[str]:
        whole = f"For the whole file as plain text, add: {flags(format='text')}"
        if not self.values:
            return [whole]
        strings = [path for path in self.values if self._size(path) and not _LABEL.fullmatch(plain(path[-1]))]
        answers = [path for path, values in self.values.items() if values and _is_answer(path)]
        answer = max(answers, key=self._size, default=None)
        prompt = self.prompt_for(answer) if answer else []
        if not prompt and len(strings) == 2 and not any(path[1:] for path in strings):
            prompt, answer = strings[:1], strings[1]
        advice = [f"For one field as text, name it, as in: {flags(text_field='.'.join(self._likeliest()))}"]
        if answer and prompt:
            advice.insert(0, f"For prompts and answers, add: {_pair(answer, prompt)}")
        may_be_text = not strings or len(self.table.records) == 1
        return advice + [self.table.hint] * bool(self.table.hint) + [whole] * may_be_text

    def refusal(self, problem: str, *advice: str) -> Error:
        shown = {repr(".".join(path)[:80])[1:-1]: values for path, values in list(self.values.items())[:_MOST_LISTED]}
        width = max(map(len, shown), default=0)
        lines = [
            f"  {name:{width}}  {', '.join(map(_sample, values[:2])) or '(empty)'}" for name, values in shown.items()
        ]
        lines += [f"  and {len(self.values) - _MOST_LISTED:,} more"] * (len(self.values) > _MOST_LISTED)
        return Error("\n".join([f"{problem} Its fields are:", *(lines or ["  none"]), *advice]))


def _is_answer(path: Path) -> bool:
    return any(plain(key).removesuffix("s") in ANSWER_NAMES for key in path)


def _pair(text: Path, prompt: list[Path]) -> str:
    names = [".".join(path) for path in prompt]
    if len(names) == 1:
        return flags(prompt_field=names[0], text_field=".".join(text))
    return flags(prompt_template="".join(f"{{{name}}}\\n" for name in names), text_field=".".join(text))


def _sample(value: Any) -> str:
    text = value[:200].decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = text if len(text) <= 48 else text[:45] + "..."
    return repr(text) if is_string(value) else text

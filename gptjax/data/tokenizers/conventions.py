"""What a Hugging Face folder says beside the vocabulary: special tokens, chat templates and how to generate."""

import dataclasses
import json
from functools import cached_property
from typing import Any, Self

from etils import epath

from gptjax.system.errors import require
from gptjax.system.files import json_bytes, parse_json

SETTINGS, SPECIALS, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEMPLATE, MORE_TEMPLATES, GENERATION = "chat_template.jinja", "additional_chat_templates", "generation_config.json"
FILES = (SETTINGS, SPECIALS, ADDED, TEMPLATE)
SAMPLING_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams"),
    *("repetition_penalty", "no_repeat_ngram_size", "max_length", "max_new_tokens"),
)


@dataclasses.dataclass(frozen=True)
class Conventions:
    """They change no text's ids, so no tokenizer's fingerprint covers them.

    An export gives them back to transformers."""

    files: dict[str, str] = dataclasses.field(default_factory=dict)
    """The text of each file, as it came."""
    vocabulary_file: str | None = None
    """The name that the tokenizer itself had there."""
    model: dict[str, Any] | None = None
    """What config.json says of special tokens and sampling. None if the tokenizer came without its model."""
    chat_day: str | None = None
    """For a template that writes the date: the one in a run's chats, so that they can be prepared again."""

    def __post_init__(self) -> None:
        for name in (*self.files, self.vocabulary_file or ""):  # They become paths in an export.
            plain = name.removeprefix(f"{MORE_TEMPLATES}/")
            require("/" not in plain and plain != "..", f"{name!r} is not a file of a tokenizer. Restore it.")

    @classmethod
    def read(cls, folder: epath.Path, vocabulary_file: str) -> Self:
        more = folder / MORE_TEMPLATES
        names = [name for name in FILES if (folder / name).exists()]
        names += sorted(f"{MORE_TEMPLATES}/{path.name}" for path in more.glob("[!.]*.jinja")) if more.exists() else []
        return cls({name: text_of(folder / name) for name in names}, vocabulary_file)

    def with_model(self, config: dict[str, Any], generation: str | None) -> Self:
        """Given the model's config.json, and the text of its generation_config.json."""
        keys = [key for key in config if key.endswith("_token_id") or key in (*SAMPLING_KEYS, "task_specific_params")]
        files = self.files | ({} if generation is None else {GENERATION: generation})
        return dataclasses.replace(self, files=files, model={key: config[key] for key in keys})

    def without_model(self) -> Self:
        """For a new model, which has only borrowed the tokenizer."""
        files = {name: text for name, text in self.files.items() if name != GENERATION}
        return dataclasses.replace(self, files=files, model=None)

    def parsed(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, "{}"))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.parsed(SPECIALS) | {key: value for key, value in self.parsed(SETTINGS).items() if value is not None}

    def token(self, key: str) -> str | None:
        """The name of a special token, such as `pad_token`."""
        token = self.settings.get(key)
        return token["content"] if isinstance(token, dict) else token

    @property
    def special_tokens(self) -> dict[str, str]:
        """The names that a chat template knows as `bos_token` and the like."""
        tokens = {key: self.token(key) for key in self.settings if key.endswith("_token")}
        return {key: name for key, name in tokens.items() if isinstance(name, str)}

    @property
    def chat_template(self) -> str | None:
        """The default one, in Jinja."""
        template = self.files.get(TEMPLATE, self.settings.get("chat_template"))
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), None)
        return template

    @property
    def prefix_scheme(self) -> str | None:
        """Which texts between a chat's markers get a space before them: `always`, `first` or `never`.

        transformers builds Llama's kind of tokenizer anew from these settings, whatever its file says. But for a
        Mistral it goes by tokenizer.json, and under `legacy` by SentencePiece's model.
        """
        if self.settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
            return None
        as_it_is = self.vocabulary_file == "tokenizer.json" or self.settings.get("legacy")
        if as_it_is and (self.model or {}).get("model_type") in ("mistral", "ministral"):
            return None
        return (
            ("always" if self.settings.get("legacy") else "first")
            if self.settings.get("add_prefix_space", True)
            else "never"
        )

    @property
    def added_tokens(self) -> list[dict[str, Any]]:
        """In the order of their ids, as arguments of the library's `AddedToken`."""
        if "added_tokens_decoder" in self.settings:
            tokens = {int(number): token for number, token in self.settings["added_tokens_decoder"].items()}
        else:  # The older file marks none as special.
            tokens = {number: {"content": name, "normalized": False} for name, number in self.parsed(ADDED).items()}
        return [tokens[number] for number in sorted(tokens)]

    @property
    def generation(self) -> dict[str, Any]:
        """The generation config. For a model that lacks the file, transformers takes it from config.json."""
        return self.parsed(GENERATION) if GENERATION in self.files else self.model or {}

    @property
    def end_ids(self) -> list[int]:
        return listed(self.generation.get("eos_token_id"))

    def ending_with(self, name: str, number: int) -> Self:
        """For a model that learns to end with this token, so that transformers too stops there."""
        changes: dict[str, dict[str, Any]] = {}
        if self.token("eos_token") not in (None, name):
            changes = {SETTINGS: {"eos_token": name}, SPECIALS: {"eos_token": name}}
        model = self.model
        if model is not None and number not in self.end_ids:
            changes[GENERATION] = {"eos_token_id": [*self.end_ids, number]}
            model = model | changes[GENERATION]
        new = {file: json_bytes(self.parsed(file) | changes[file]).decode() for file in changes if file in self.files}
        return dataclasses.replace(self, files=self.files | new, model=model)

    def with_template(self, template: str) -> Self:
        files = self.files | {TEMPLATE: template}
        if self.settings.get("split_special_tokens"):  # transformers would take the template's own for text.
            files[SETTINGS] = json_bytes(self.parsed(SETTINGS) | {"split_special_tokens": False}).decode()
        return dataclasses.replace(self, files=files)

    def stopping_at(self, ids: list[int]) -> Self:
        """With a generation config that has these end tokens."""
        generation = {key: value for key, value in self.generation.items() if key != "task_specific_params"}
        files = self.files | {GENERATION: json_bytes(generation | {"eos_token_id": ids}).decode()}
        return dataclasses.replace(self, files=files)


def text_of(path: epath.Path) -> str:
    content = path.read_bytes()
    if path.suffix == ".json":
        parse_json(content, path)
    return content.decode(json.detect_encoding(content))


def listed(ids: object) -> list[int]:
    """transformers takes one id or several."""
    return [number for number in (ids if isinstance(ids, list) else [ids]) if isinstance(number, int)]

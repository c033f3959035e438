"""The `data` section: where the text comes from and how it becomes tokens."""

import re
import string
from dataclasses import dataclass

from gptjax.config.limits import require_within
from gptjax.system.errors import Error, require, require_choice

FORMATS = ("text", "lines", "json", "csv", "tsv", "parquet", "arrow", "tokens")
TOKEN_DTYPES = ("uint16", "uint32")
PACKINGS = ("whole", "stream")
READING_RULES = 2
READING_KEYS = (
    *("format", "encoding", "text_field", "prompt_field", "prompt_template", "separator", "token_dtype"),
    *("csv_quotes", "csv_header", "skip_broken"),
)
"""The settings that say how a file becomes documents."""
SOURCE_KEYS = (*READING_KEYS, "reading_rules", "tfds_dir")
"""All that it takes to read a source, as evaluation does."""

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class DataConfig:
    source: str = "python_stdlib"
    """A file, folder, glob or URL, a prepared folder, `tfds:NAME`, or a named dataset."""
    mixture: tuple[str, ...] = ()
    """Several sources, which take the place of `source`."""
    weights: tuple[float, ...] = ()
    """Each source's share of the mixture's windows. Unset, shares follow the sources' sizes."""
    val_source: str | None = None
    """A separate source to validate on, in place of `val_fraction`."""
    val_fraction: float = 0.01
    """The share of the corpus that is held out for validation."""
    max_tokens: int | None = None
    """Stop preparing after this many training tokens."""
    max_val_tokens: int | None = None
    """Validate on just this many tokens, from the start of the validation split."""
    fit_to_run: bool = False
    """With `max_tokens` unset, prepare just as many tokens as the run trains on."""

    format: str | None = None
    """`text`, `lines`, `json`, `csv`, `tsv`, `parquet`, `arrow` or `tokens`, where a file's name doesn't tell."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    text_field: str | None = None
    """The field that holds the text, where it is not plain which one it is. `a.b` is a nested one."""
    prompt_field: str | None = None
    """A field whose text comes before `text_field`'s, and is read but not scored."""
    prompt_template: str | None = None
    """A prompt made from several fields, as in `{instruction}\\n{input}\\n`. It takes the place of `prompt_field`."""
    separator: str | None = None
    """Text that ends a document inside a text file."""
    token_dtype: str | None = None
    """`uint16` or `uint32`: the width of the ids in a `.bin` file that has no header."""
    csv_quotes: bool = True
    """Off, a quotation mark in a CSV or TSV file is an ordinary character."""
    csv_header: bool = True
    """Off, the first row of a CSV or TSV file is data, and its columns are called 1, 2, and so on."""
    skip_broken: bool = False
    """Count broken records and go on, rather than stop at the first."""
    reading_rules: int = READING_RULES
    """`1` reads a source as version 0.1.0 did. A stored run keeps the rules that it began with."""

    tokenizer: str = "bpe"
    """`char`, `word`, `byte`, `bpe`, `unigram`, a SentencePiece file, or a model that has a tokenizer."""
    vocab_size: int = 8192
    """The size of a tokenizer that we train; others ignore it."""
    sample_chars: int = 16_000_000
    """The most characters that a tokenizer is trained on."""
    end_token: str | None = None
    """The token that ends a document, where a borrowed tokenizer names none. Empty, none does."""
    document_masks: bool = False
    """Keep tokens from attending to other documents in their window."""
    packing: str | None = None
    """`whole` keeps each example inside one window, and `stream` cuts anywhere. Unset, pairs and chats are whole."""

    # The keys below change neither tokens nor batches.
    max_lost_share: float = 0.1
    """The share of a text's characters that a borrowed tokenizer may lose."""
    tfds_dir: str | None = None
    """The folder in which TensorFlow Datasets are already built, or are to be built."""
    workers: int | None = None
    """How many threads tokenize. Unset, one for each core."""
    cache_gb: float = 40.0
    """The disk space on each host for copies of shards that lie in a bucket."""
    val_sets: tuple[str, ...] = ()
    """More sources to validate on, each as `NAME=SOURCE`. They are logged as `val_loss/NAME` and `val_bpb/NAME`."""

    @property
    def named_val_sets(self) -> dict[str, str]:
        """Each one's source, by its name."""
        return {name.strip(): source for name, _, source in (entry.partition("=") for entry in self.val_sets)}

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompt_field or self.prompt_template)

    @property
    def prompt_parts(self) -> list[tuple[str, str | None]]:
        """The prompt as literal texts, each with the field that follows it. A field is only ever a name."""
        if self.prompt_template is None:
            return [("", self.prompt_field)] if self.prompt_field else []
        advice = "Put a field's name between braces, as in {question}, and double a brace that is text."
        try:
            parts = list(string.Formatter().parse(unescaped(self.prompt_template)))
        except ValueError as error:
            raise Error(f"data.prompt_template={self.prompt_template!r} is not valid ({error}). {advice}") from None
        fields = [(name, spec or conversion) for _, name, spec, conversion in parts if name is not None]
        require(
            fields and all(name and not more for name, more in fields),
            f"data.prompt_template={self.prompt_template!r} must name fields, and do no more with them. {advice}",
        )
        return [(literal, name) for literal, name, _, _ in parts]

    def __post_init__(self) -> None:
        require_within("data.", self)
        require(all(self.mixture or [self.source]), "A data source is empty. Name a file, folder or URL.")
        require(
            not self.weights or len(self.weights) == len(self.mixture),
            f"data.weights has {len(self.weights)} entries and data.mixture has {len(self.mixture)}. "
            "Give one weight for each source.",
        )
        names = [entry.partition("=")[0].strip() for entry in self.val_sets]
        for entry, name in zip(self.val_sets, names, strict=True):
            require(
                name and name.isprintable() and "://" not in name and entry.partition("=")[2].strip(),
                f'{entry!r} in data.val_sets should be NAME=SOURCE, as in \'["wiki=wiki.txt", "code=src"]\'.',
            )
            require(names.count(name) == 1, f"data.val_sets has the name {name} twice. Give each set its own.")
        if self.format is not None:
            require_choice("data.format", self.format, FORMATS)
        if self.packing is not None:
            require_choice("data.packing", self.packing, PACKINGS)
        if self.token_dtype is not None:
            require_choice("data.token_dtype", self.token_dtype, TOKEN_DTYPES)
        require(self.separator != "", "data.separator is empty. Give the text between documents, or leave it out.")
        require(
            self.prompt_template is None or (self.prompt_parts and not self.prompt_field),
            "data.prompt_template takes the place of data.prompt_field. Leave one of them out.",
        )
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise Error(f"data.encoding={self.encoding!r} is unknown. Try utf-8, cp1252 or gbk.") from None


def unescaped(text: str) -> str:
    """A shell passes `\\n` on as two characters. They stand for a line break, as `\\t` does for a tab."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)

"""Whether today's rules read a source otherwise than the first release's did, found by reading it both ways."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from gptjax.config.data import READING_RULES, DataConfig
from gptjax.data.preparation.choice import existing_tokenizer, prepared_source
from gptjax.data.preparation.mixture import splits_of
from gptjax.data.preparation.passages import Passage, passages
from gptjax.data.preparation.vocabulary import require_suited
from gptjax.data.sources.file import File
from gptjax.data.sources.readers import Reader, Skip
from gptjax.data.sources.token_files import require_made_by
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system import console
from gptjax.system.errors import Error, Outage
from gptjax.system.files import is_remote

# The rules differ in what they guess from a file's start, so the starts of so many files are compared.
_LOCAL_FILES, _REMOTE_FILES, _CHARS = 1000, 4, 1 << 14


def changed_reading(data: DataConfig, workdir: str | None, tokenizer: Tokenizer | None = None) -> str | None:
    """What today's rules do otherwise, as the end of a sentence. `tokenizer` takes the place of `data.tokenizer`."""
    then, now = (dataclasses.replace(data, reading_rules=rules) for rules in (1, READING_RULES))
    with console.muted():
        try:
            return _first_change(then, now, workdir, tokenizer)
        except Outage:
            raise
        except Error as error:
            return f"stop with this message: {error}"


def _first_change(then: DataConfig, now: DataConfig, workdir: str | None, tokenizer: Tokenizer | None) -> str | None:
    if not tokenizer and not prepared_source(now):
        first, tokenizer = existing_tokenizer(then), existing_tokenizer(now)
        if first and tokenizer and first.fingerprint != tokenizer.fingerprint:
            return f"give other tokens with data.tokenizer={now.tokenizer}."
    for old, new in zip(splits_of(then, workdir), splits_of(now, workdir), strict=True):
        if not (old and new):
            continue
        before, after = ([file for file in splits.train if not file.skip] for splits in (old, new))
        if moved := {file.path for file in before} - {file.path for file in after}:
            return f"not train on {min(moved)}{f' and {len(moved) - 1:,} more' * (len(moved) > 1)}."
        before, after = before + old.validation, after + new.validation
        if [(file.path, file.stamp) for file in before] != [(file.path, file.stamp) for file in after]:
            return "validate on other files." if len(old.validation) != len(new.validation) else "take other files."
        require_made_by(new.train + new.validation, tokenizer, now)
        most = math.inf if now.skip_broken else _REMOTE_FILES if is_remote(after[0].path) else _LOCAL_FILES
        for was, file in list(zip(before, after, strict=True))[:: int(len(after) // most) + 1]:
            if any(a != b for a, b in itertools.zip_longest(_start(was, then), _start(file, now))):
                return f"take other text from {file.path}."
        if tokenizer:
            require_suited(tokenizer, [new.train, new.validation], now)
    return None


def _start(file: File, data: DataConfig) -> Iterator[Passage | bytes]:
    """All of the file, if broken records are skipped: one that was broken then may not be now."""
    left = math.inf if data.skip_broken else _CHARS
    for item in passages(Reader(file, data)):
        if not isinstance(item, Skip):
            yield item.tobytes() if isinstance(item, np.ndarray) else item
            if (left := left - len(item if isinstance(item, np.ndarray) else item.text)) <= 0:
                return

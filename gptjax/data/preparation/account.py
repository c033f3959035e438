"""Says what was read: the files of each split, the fields, what was left out, and one example from the tokens."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptjax.config.data import DataConfig
from gptjax.data import packing
from gptjax.data.corpus import Corpus, open_corpus
from gptjax.data.damage import Damage, Origin
from gptjax.data.examples import Examples
from gptjax.data.manifest import members_of, read_manifest
from gptjax.data.shards import UNSCORED, Tokens
from gptjax.data.sources.file import File
from gptjax.data.sources.readers import Reader
from gptjax.data.sources.splits import Splits, common_folder, seemingly_held_out
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system import console
from gptjax.system.bucket import reaching
from gptjax.system.files import as_path, is_remote

_NAMED = 3  # Of files, of notes, and of ways to take fields.
_SHOWN_SOURCES = 8
_EXAMPLE_TOKENS, _EXAMPLE_PIECES, _EXAMPLE_CHARS = 8192, 25, 200
_HELD_OUT = {"hash": "documents chosen by their hash", "end": "the end of the text", "source": "files of its own"}


def of_files(splits: Splits) -> dict[str, Any]:
    """Names count from the folder that holds them all, so that they stay true if it moves."""
    train, validation = ([file for file in files if not file.skip] for files in splits[:2])
    root = common_folder(itertools.chain(train, validation, *splits.left_out.values())) + "/"

    def listed(files: list[File]) -> dict[str, Any]:
        names = [file.name if file.path.startswith("http") else file.path.removeprefix(root) for file in files[:_NAMED]]
        return {"files": len(files), "names": names}

    left_out = {reason: listed(files) for reason, files in splits.left_out.items()}
    doubtful = listed(seemingly_held_out(train))
    return {"train": listed(train), "validation": listed(validation), "left_out": left_out, "doubtful": doubtful}


def of_readers(readers: list[Reader]) -> dict[str, Any]:
    """Each has read its first item."""
    fields = list(dict.fromkeys(reader.fields for reader in readers if reader.fields))
    notes = list(dict.fromkeys(note for reader in readers for note in reader.notes))
    return {"fields": [each._asdict() for each in fields[:_NAMED]], "notes": notes[:_NAMED]}


def explain(corpus: Corpus, data: DataConfig, window: int | None = None) -> Corpus:
    """Shows the account of what `prepare` returned, and fills it in. With `window`, also how examples fit that."""
    if not corpus.complete:
        return corpus
    folder, origin = as_path(corpus.path), Origin(corpus.path)
    with reaching(corpus.path):
        top = read_manifest(folder, origin)
        manifests = [read_manifest(member, origin) for member in members_of(folder, top)] or [top]
        sources = corpus.sources
        if any(is_remote(shard.path) for tokens in sources for shard in tokens.shards):  # So that none is copied.
            sources = open_corpus(folder, dataclasses.replace(data, cache_gb=0), corpus.tokenizer).sources
        examples = [
            _example(tokens, corpus.tokenizer, "chats" in manifest)
            for tokens, manifest in zip(sources, manifests, strict=True)
        ]
    names, found = data.mixture or [data.source], corpus.account["sources"]
    if len(names) < len(sources):  # It is a mixture that was prepared before.
        names, found = [f"{data.source}, source {index}" for index in range(len(sources))], [{}] * len(sources)
    blank: dict[str, Any] = {"train": None, "validation": None, "left_out": {}, "fields": [], "notes": []}
    blank["doubtful"] = None
    accounts = [
        {"source": name, **blank, **manifest.get("read", {}), **files, "split": manifest["split"], "example": example}
        for name, manifest, files, example in zip(names, manifests, found, examples, strict=True)
    ]
    lines = [line for account in accounts[:_SHOWN_SOURCES] for line in _lines(account)]
    if len(accounts) > _SHOWN_SOURCES:
        lines.append(f"And {len(accounts) - _SHOWN_SOURCES:,} more sources, which `gptjax prepare --json` describes.")
    for reason, skipped in corpus.skipped.items():
        places = skipped["examples"][:_NAMED]
        lines.append(f"Skipped {skipped['count']:,} as {reason}: {_some(places, skipped['count'], '; ')}")
    notes, warnings = packing.describe(corpus, window) if window else ([], [])
    console.note("\n".join(line.replace("\n", "\\n") for line in lines + notes))
    for warning in warnings:
        console.warn(warning)
    return dataclasses.replace(corpus, account={"sources": accounts, "packing_notes": notes + warnings})


def _example(tokens: Tokens, tokenizer: Tokenizer, chats: bool) -> list[dict[str, Any]]:
    """The first document for training, in pieces of `text` or of one special `token`."""
    with contextlib.suppress(Damage):  # Whoever needs the tokens will meet it, and knows what to do.
        stored = tokens.read(np.zeros(1, np.int64), min(len(tokens), _EXAMPLE_TOKENS))[0]
        ids, scored = (stored & ~UNSCORED).tolist(), (stored < UNSCORED).tolist()
        ended = tokenizer.eos_id in ids[1:] and not chats
        count = ids.index(tokenizer.eos_id, 1) + 1 if ended else len(ids)
        if chats and isinstance(tokens, Examples) and 0 < tokens.lengths[0] <= count:
            ended, count = True, int(tokens.lengths[0])
        pieces = list(itertools.islice(pieces_of(ids[:count], scored, tokenizer), _EXAMPLE_PIECES + 1))
        return _shortened(
            pieces[:_EXAMPLE_PIECES], more=len(pieces) > _EXAMPLE_PIECES or not (ended or count == len(tokens))
        )
    return []


def pieces_of(ids: list[int], scored: list[bool], tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Each is some `text` or one special `token`, and is `scored` or not."""
    done = ""
    runs = itertools.groupby(range(len(ids)), lambda at: (scored[at], not tokenizer.token_bytes[ids[at]] and at + 1))
    for (is_scored, special), places in runs:
        stop = max(places) + 1
        if special:
            yield {"token": tokenizer.spell(ids[stop - 1]), "scored": is_scored}
        else:  # With what came before, since a space may rest on that.
            text, done = (whole := tokenizer.decode(ids[:stop]))[len(done) :], whole
            yield {"text": text, "scored": is_scored}


def by_scoring(pieces: list[dict[str, Any]]) -> Iterator[str]:
    """A line for each stretch that is scored or is not. Text is in quotes, so it cannot pass for a token."""
    for scored, same in itertools.groupby(pieces, lambda piece: piece["scored"]):
        shown = (json.dumps(p["text"], ensure_ascii=False) if "text" in p else p.get("token", "...") for p in same)
        yield f"{'[scored]' if scored else '[not scored]'} {' '.join(shown)}"


def _shortened(pieces: list[dict[str, Any]], more: bool) -> list[dict[str, Any]]:
    """A piece with `omitted` stands for text that is not shown. `more` says that the document goes on."""
    short: list[dict[str, Any]] = []
    for piece in pieces:
        gap, text = {"omitted": True, "scored": piece["scored"]}, piece.get("text", "")
        goes_on = more and piece is pieces[-1]
        if len(text) <= _EXAMPLE_CHARS:
            short += [piece, gap] if goes_on else [piece]
        else:
            head, tail = text[: _EXAMPLE_CHARS * 3 // 5], text[-_EXAMPLE_CHARS // 4 :]
            short += [piece | {"text": head}, gap] + [piece | {"text": tail}] * (not goes_on)
    return short


def _lines(account: dict[str, Any]) -> Iterator[str]:
    def files(found: dict[str, Any]) -> str:
        return _some(found["names"], found["files"])

    def fields(names: list[str]) -> str:
        return _some([repr(name[:60]) for name in names[:12]], len(names))

    yield f"Read from {account['source']}:"
    if account["train"]:
        yield f"  Training:    {files(account['train'])}"
    if account["doubtful"] and account["doubtful"]["files"]:
        yield (
            f"  Note:        These are trained on, though named like a held-out split: {files(account['doubtful'])}. "
            "If they are one, give data.source a pattern that leaves them out."
        )
    apart = account["validation"] and account["validation"]["files"]
    yield f"  Validation:  {files(account['validation']) if apart else _HELD_OUT[account['split']]}"
    for reason, found in account["left_out"].items():
        yield f"  Left out:    {files(found)} ({reason})"
    for taken in account["fields"]:
        prompt = f", after a prompt from {fields(taken['prompt'])}" * bool(taken["prompt"])
        unused = f"; left out: {fields(taken['left_out'])}" * bool(taken["left_out"])
        yield f"  Field:       {fields([taken['text']])}{prompt}{unused}"
    yield from (f"  Note:        {note}" for note in account["notes"])
    for index, line in enumerate(by_scoring(account["example"])):
        yield f"  {'' if index else 'Example:':12} {line}"


def _some(names: list[str], count: int, between: str = ", ") -> str:
    return between.join(names) + f" and {count - len(names):,} more" * (count > len(names))

"""Names the sources of prepared data, and finds a row's text in their files. The shards do not say which file it is."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data import Corpus, is_prepared
from gptjax.data.damage import Origin
from gptjax.data.manifest import members_of as folders_of
from gptjax.data.manifest import read_manifest
from gptjax.data.preparation.mixture import members_of
from gptjax.data.preparation.passages import Passage, passages
from gptjax.data.sources.listing import is_on_disk
from gptjax.data.sources.readers import Reader
from gptjax.data.sources.splits import find_splits
from gptjax.system import console
from gptjax.system.errors import Error
from gptjax.system.files import as_path

_SEARCHED_BYTES = 4 << 30  # A source's bytes times the texts to look for: some seconds' work.
_LEAST_CHARS = 8


class Source(NamedTuple):
    name: str
    data: DataConfig | None
    """Its own settings, unless it is inside a mixture that was prepared before."""
    file: str | None
    """Its training file, if it has just one."""
    bytes: int


def name_sources(corpus: Corpus, data: DataConfig) -> list[Source]:
    folder, origin, members = as_path(corpus.path), Origin(corpus.path), members_of(data)
    top = read_manifest(folder, origin)
    manifests = [read_manifest(member, origin) for member in folders_of(folder, top)] or [top]
    sources = []
    for index, manifest in enumerate(manifests):
        own, files = members[index] if len(members) == len(manifests) else None, manifest.get("read", {}).get("train")
        file = files["names"][0] if files and files["files"] == 1 else None
        sources.append(Source(own.source if own else f"{data.source}, source {index}", own, file, manifest["bytes"]))
    return sources


def find_in_files(source: Source, rows: list[list[str]], workdir: str) -> list[list[str]]:
    """For each row, the places of those of its texts that only one file holds. Only files on a disk are searched."""
    rows = [[text.strip("\ufffd").strip() for text in row] for row in rows]  # A row may begin inside a character.
    wanted = {text for row in rows for text in row if len(text) >= _LEAST_CHARS}
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)  # By text and file.
    data = source.data
    if data and wanted and is_on_disk(data.source) and not is_prepared(data.source):
        if source.bytes * max(len(wanted), 16) > _SEARCHED_BYTES:
            console.note(f"{source.name} is too large to search for each row's file. Try grep with a row's text.")
        else:
            with contextlib.suppress(Error), console.muted():  # The source may be gone.
                for file, place, text in _matches(data, wanted, workdir):
                    found[text][file] = "" if file in found[text] else place  # A repeated text has no one line.
    known = [source.file] if source.file else []
    places = (
        [file + place for text in row if len(found[text]) == 1 for file, place in found[text].items()] for row in rows
    )
    return [list(dict.fromkeys(each)) or known for each in places]


def _matches(data: DataConfig, wanted: set[str], workdir: str) -> Iterator[tuple[str, str, str]]:
    """The file, the place in it and the text, for each passage that holds one."""
    for file in find_splits(data, workdir).train:
        reader, document, line = Reader(file, data), 0, 1
        for passage in passages(reader) if file.format != "tokens" else ():
            if not isinstance(passage, Passage):
                continue
            document, line = (document + 1, 1) if passage.opens else (document, line)
            content = passage.prompt + passage.text
            for text in wanted:
                if (at := content.find(text)) >= 0:
                    above = content.count("\n", 0, at)
                    place = f", document {document}" if reader.fields or document > 1 else f", line {line + above}"
                    yield file.path, place if content.find(text, at + 1) < 0 else "", text
            line += content.count("\n")

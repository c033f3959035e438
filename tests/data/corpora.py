"""Small corpora for the data tests, and ways to read prepared data back without the loader."""

import csv
import io
import json
import random
from pathlib import Path

import numpy as np

from gptjax.config import DataConfig
from gptjax.data import prepare, read_documents

AWKWARD = [
    "A plain line, with a comma.",
    'She said "no"; then\tleft.\n\nTwo  spaces   and a blank line. ',
    "  x² ħ ﬁ ＡＢＣ 👩‍👩‍👧 naïve 日本語 Привет ▁ ▁▁a",
    "one\u2028record\x85with\x0cbreaks\x1cinside",
    "<|endoftext|> </s> <unk> <0x41> is ordinary text",
    "back\\slash | pipe 007",
]


def prose(count, words=30, seed=0):
    """Distinct documents of made-up words."""
    draw = random.Random(seed)
    vocabulary = ["".join(draw.choices("etaoinshrdlucm", k=draw.randint(2, 8))) for _ in range(600)]
    return [f"{seed}-{index} " + " ".join(draw.choices(vocabulary, k=words)) + "." for index in range(count)]


def as_jsonl(documents):
    return "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(documents))


def as_csv(documents, delimiter=",", header=("id", "text")):
    page = io.StringIO()
    csv.writer(page, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(documents)])
    return page.getvalue()


def as_parquet(columns, **options):
    import pyarrow.parquet

    page = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), page, **options)
    return page.getvalue()


def as_arrow(columns, writer="new_stream"):
    import pyarrow.ipc

    page, table = io.BytesIO(), pyarrow.table(columns)
    with getattr(pyarrow.ipc, writer)(page, table.schema) as file:
        file.write_table(table, max_chunksize=7)
    return page.getvalue()


def as_llmc(ids):
    """The layout of llm.c's dev/data/data_common.py: 256 int32 of header, then uint16 ids."""
    return np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, "<u2").tobytes()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def settings(source, **more):
    return DataConfig(**{"source": str(source), "tokenizer": "byte", **more})


def prepared(source, out=None, shard=None, **more):
    return prepare(settings(source, **more), out=out, shard=shard)


def documents_in(source, **more):
    return ["".join(pieces) for pieces in read_documents(settings(source, **more))]


def stored(corpus, split):
    """A split's ids, read as docs/formats.md describes the format."""
    folder = Path(corpus.path)
    dtype = json.loads((folder / "corpus.json").read_text())["dtype"]
    return np.concatenate([np.fromfile(path, dtype) for path in sorted(folder.glob(f"{split}-*.tokens"))])


def texts(corpus, split):
    """The documents of a split."""
    ids = stored(corpus, split)
    runs = np.split(ids, np.flatnonzero(ids == corpus.tokenizer.eos_id) + 1)
    return [corpus.tokenizer.decode(run) for run in runs if len(run)]


def flip(path, bit=None):
    """Changes one bit in place, by default in the middle."""
    with open(path, "r+b") as file:
        content = file.read()
        at, place = divmod(len(content) * 4 if bit is None else bit, 8)
        file.seek(at)
        file.write(bytes([content[at] ^ 1 << place]))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

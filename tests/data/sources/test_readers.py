"""Every format, saved in every way, gives the same documents; what is broken or ambiguous is named."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow
import pytest
from corpora import (
    AWKWARD,
    as_arrow,
    as_csv,
    as_jsonl,
    as_llmc,
    as_parquet,
    documents_in,
    prepared,
    prose,
    save,
    settings,
    stored,
)
from hypothesis import given, strategies

from gptjax import Error
from gptjax.data import read_documents
from gptjax.data.sources import decoding, json_records, records

DOCUMENTS = AWKWARD + prose(20)
JSONL, CSV, TSV = as_jsonl(DOCUMENTS), as_csv(DOCUMENTS), as_csv(DOCUMENTS, "\t")
ARRAY = json.dumps([{"text": text} for text in DOCUMENTS], indent=2, ensure_ascii=False)
PARQUET = as_parquet({"url": ["u"] * len(DOCUMENTS), "text": DOCUMENTS}, row_group_size=7)


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def crlf(text):
    return text.replace("\n", "\r\n")


FORMS = {
    "array.json": ARRAY,
    "one line.json": json.dumps([{"text": text} for text in DOCUMENTS]),
    "strings.json": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in DOCUMENTS]}, indent=1),
    "export.json": json.dumps({"name": "Notes", "messages": [{"from": "me", "text": text} for text in DOCUMENTS]}),
    "pretty objects.jsonl": "\n".join(json.dumps({"text": text}, indent=2) for text in DOCUMENTS),
    "plain.csv": CSV,
    "plain.tsv": TSV,
    "plain.parquet": PARQUET,
    "bytes.parquet": as_parquet({"text": [text.encode() for text in DOCUMENTS]}),
    "dictionary.parquet": as_parquet({"words": pyarrow.array(DOCUMENTS).dictionary_encode()}),
    "parquet without a suffix": PARQUET,
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.zst": zstd(CSV),
    "two frames.jsonl.zst": zstd(JSONL[:500]) + zstd(JSONL[500:]),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd(JSONL),
    "two members.jsonl.gz": gzip.compress(JSONL[:500].encode()) + gzip.compress(JSONL[500:].encode()) + bytes(9),
    "gzip by another name.jsonl": gzip.compress(JSONL.encode()),
    "with NaN.json": json.dumps([{"text": text, "score": float("nan")} for text in DOCUMENTS]),
    "raw tabs.json": ARRAY.replace("\\t", "\t"),
    "stream.arrow": as_arrow({"text": DOCUMENTS}),
    "stream.arrow.gz": gzip.compress(as_arrow({"text": DOCUMENTS})),
    "file.feather": as_arrow({"id": range(len(DOCUMENTS)), "review": DOCUMENTS}, "new_file"),
    "one column.csv": "".join('"{}"\n'.format(t.replace('"', '""')) for t in ["Full review", *DOCUMENTS]),
    "tagged.jsonl": "".join(json.dumps({"review": t, "stars": 4, "tags": ["a"]}) + "\n" for t in DOCUMENTS),
    "a.json.bz2": bz2.compress(ARRAY.encode()),
    "a.tsv.xz": lzma.compress(TSV.encode()),
    "a.parquet.gz": gzip.compress(PARQUET),
    "unpacked by a browser.jsonl.gz": JSONL,
    "lines.json": JSONL,
    "lines.ndjson": JSONL,
    "UPPER.JSONL": JSONL,
    "UPPER.CSV.GZ": gzip.compress(CSV.encode()),
    "données [1] (copy).jsonl": JSONL,
    "mark.jsonl": "\ufeff" + JSONL,
    "mark.json": "\ufeff" + ARRAY,
    "mark.csv": "\ufeff" + CSV,
    "crlf.jsonl": crlf(JSONL),
    "crlf.json": crlf(ARRAY),
    "crlf.csv": crlf(CSV),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16.json": ("\ufeff" + ARRAY).encode("utf-16-be"),
    "utf16.tsv": crlf(TSV).encode("utf-16"),
    "utf32.csv": CSV.encode("utf-32"),
    "blank lines.jsonl": "\n \n" + JSONL.replace("\n", "\n\n"),
    "blank lines.csv": "\n" + CSV + "\n,\n\n",
    "no final newline.jsonl": JSONL[:-1],
    "no final newline.csv": CSV[:-1],
    "semicolons.csv": as_csv(DOCUMENTS, ";"),
    "tabs.csv": TSV,
    "sep line.csv": "sep=;\n" + as_csv(DOCUMENTS, ";"),
    "title.csv": "Export of 3 May\n\n" + CSV,
    "padded title.csv": "Export of 3 May,\n,\n" + CSV,
    "title like a column.csv": "Story\n" + CSV,
    "padded title like a column.csv": "Story,\n" + CSV,
    "space after commas.csv": "id, text\n" + "".join('1, "{}"\n'.format(t.replace('"', '""')) for t in DOCUMENTS),
    "spaced name.csv": as_csv(DOCUMENTS, header=("Id", " Text ")),
    "spaced name.jsonl": JSONL.replace('"text"', '" Text "'),
    "only strings.csv": as_csv(DOCUMENTS, header=("", "review")),
    "joined.csv": as_csv(DOCUMENTS[:9]) + "\ufeff" + as_csv(DOCUMENTS[9:]),
    "joined.jsonl": as_jsonl(DOCUMENTS[:9]) + "\ufeff" + as_jsonl(DOCUMENTS[9:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents_and_shards(tmp_path, name):
    path = save(tmp_path / name, FORMS[name])
    assert documents_in(path) == DOCUMENTS
    clean = prepared(save(tmp_path / "clean.jsonl", JSONL), val_fraction=0.2)
    corpus = prepared(path, val_fraction=0.2)
    assert corpus.fingerprint == clean.fingerprint
    assert all(np.array_equal(stored(corpus, split), stored(clean, split)) for split in ("train", "val"))


def test_a_title_is_listed_as_skipped(tmp_path):
    path = save(tmp_path / "a.csv", FORMS["title.csv"])
    assert prepared(path).skipped == {"not data": {"count": 1, "examples": [f"{path}, line 1"]}}


def test_text_files_give_the_same_shards_and_tokenizer_as_records(tmp_path):
    for index, text in enumerate(DOCUMENTS):
        save(tmp_path / "folder" / f"{index:02d}.txt", text)
    options = {"tokenizer": "bpe", "vocab_size": 400, "val_fraction": 0.2}
    sources = (tmp_path / "folder", save(tmp_path / "a.csv", CSV), save(tmp_path / "a.parquet", PARQUET))
    assert len({prepared(source, **options).fingerprint for source in sources}) == 1


TEXT = "\n".join(AWKWARD) + "\n"


@pytest.mark.parametrize(
    "content",
    ["\ufeff" + TEXT, crlf(TEXT), crlf(TEXT).encode("utf-16"), ("\ufeff" + TEXT).encode("utf-16-be"), zstd(TEXT)],
    ids=["mark", "crlf", "utf-16", "utf-16-be", "zstd"],
)
def test_a_text_file_reads_like_the_clean_one(tmp_path, content, monkeypatch):
    monkeypatch.setattr(decoding, "READ_CHARS", 1)  # Every CRLF then falls between two reads.
    assert documents_in(save(tmp_path / "a.txt", content)) == [TEXT]


def test_text_that_opens_like_bzip2_is_text(tmp_path):
    assert documents_in(save(tmp_path / "a.txt", "BZh9 opens a bzip2 file.")) == ["BZh9 opens a bzip2 file."]


def test_a_lone_carriage_return_and_an_escaped_crlf_are_text(tmp_path):
    assert documents_in(save(tmp_path / "a.txt", "10%\r20%\r")) == ["10%\r20%\r"]
    assert documents_in(save(tmp_path / "a.jsonl", '{"text": "a\\r\\nb"}')) == ["a\r\nb"]


@given(
    strategies.lists(strategies.text(min_size=1).filter(str.strip), min_size=1, max_size=4),
    strategies.sampled_from([None, 2]),
    strategies.booleans(),
)
def test_any_unicode_survives_json_wherever_a_read_ends(tmp_path_factory, documents, indent, escaped):
    path = tmp_path_factory.getbasetemp() / "any.json"
    save(path, json.dumps([{"n": 1.5, "text": text} for text in documents], indent=indent, ensure_ascii=escaped))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "READ_CHARS", 3)
        assert documents_in(path) == documents


@pytest.mark.parametrize(
    ("name", "content", "message", "fix"),
    [
        ("a.txt", "fine\ncafé\n".encode("cp1252"), r"a.txt, line 2: .*data.encoding", {"encoding": "cp1252"}),
        ("a.csv", "text\nfine\ncafé\n".encode("cp1252"), r"a.csv, line 3: .*data.encoding", {"encoding": "cp1252"}),
        ("a.txt", "a café".encode("utf-16-le"), "a.txt .*data.encoding=utf-16-le", {"encoding": "utf-16-le"}),
        ("a.csv", "title,plot\nx,café\n", "title  'x'\n  plot   'café'", {"text_field": "Plot"}),
        ("a.json", '{"a": "x", "b": "café"}', "a  'x'\n  b  'café'", {"text_field": "b"}),
        ("a.parquet", as_parquet({"a": ["x"], "b": ["café"]}), "a  'x'\n  b  'café'", {"text_field": "b"}),
        ("a.tsv", 'text\n"So," a café\n', "a.tsv, line 2: .*data.csv_quotes=false", {"csv_quotes": False}),
        ("a.json", '{"n": 1, "of": ["café"]}', "data.format=text", {"format": "text"}),
    ],
)
def test_what_is_ambiguous_names_the_setting_that_settles_it(tmp_path, name, content, message, fix):
    path = save(tmp_path / name, content)
    with pytest.raises(Error, match=message):
        prepared(path)
    assert "café" in documents_in(path, **fix)[-1]


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", '{"text": "one"}\n\n{"text": "cut\n{"text": "two"}\n', 3),
        ("a.jsonl", '{"text": "one"}\n{"other": "x"}\n{"text": "two"}\n', 2),
        ("a.jsonl", '{"text": "one"}\n{"text": {"a": 7}}\n{"text": "two"}\n', 2),
        ("a.jsonl", '{"text": "one"}\n{"text": "\\ud800"}\n{"text": "two"}\n', 2),
        ("a.jsonl", '{"text": "one"}\n{"text": "x", "n": ' + "[" * 101 + "]" * 101 + '}\n{"text": "two"}', 2),
        ("a.jsonl", '{"text": "one"}\n' + "[" * 200_000 + '\n{"text": "two"}', 2),
        ("a.json", '[{"text": "one"},\n{"text": "\\ud83d\\u0041"},\n{"text": "two"}]', 2),
        ("a.json", '[\n{"text": "one"},\n\n3,\n{"text": "two"}]', 4),
        ("a.csv", 'id,text,note\n1,one,"two\nlines"\n2,too,many,cells\n3,two,\n', 4),
        ("a.csv", 'id,text\n1,one\n2,"a"b\n3,two\n', 3),
    ],
    ids=["cut", "key", "object", "surrogate", "deep", "very deep", "half a pair", "array", "cells", "quotes"],
)
def test_a_broken_record_stops_or_is_counted(tmp_path, name, content, line):
    path = save(tmp_path / name, content)
    with pytest.raises(Error, match=f"{name}, line {line}: .*data.skip_broken=true"):
        prepared(path)
    corpus = prepared(path, skip_broken=True)
    assert corpus.skipped == {"broken": {"count": 1, "examples": [f"{path}, line {line}"]}}
    assert documents_in(path, skip_broken=True) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "one"},\n{"text": "tw', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "one"},\n', "line 3: not valid JSON"),
        ("a.json", "[" * 200_000, "line 1: .*100 levels"),
        ("a.csv", 'id,text\n1,"open\n2,two\n3,three\n', "line 2: bad quoting"),
        ("a.csv", "1,first words\n2,more words\n", "line 1 looks like data"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "Cannot read .*a.jsonl.gz"),
        ("a.txt.zst", zstd(JSONL)[:-20], "Cannot read .*a.txt.zst"),
        ("a.txt.gz", gzip.compress(JSONL.encode())[:10] + b"\xff" * 99, "Cannot read .*a.txt.gz"),
        ("a.txt.zst", zstd(JSONL)[:4] + b"\xff" * 99, "Cannot read .*a.txt.zst"),
        ("a.arrow", FORMS["stream.arrow"][:-99], "Cannot read .*a.arrow"),
        ("a.parquet", PARQUET[:-20], "Cannot read .*a.parquet"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "Cannot read .*a.txt"),
        ("a.docx", b"PK\x03\x04\x14\0\0\0\x08\0\xff\xfe", "a.docx is not text"),
        ("a.bin", as_llmc(range(100))[:-2], "a.bin is cut short"),
        ("a.bin.gz", gzip.compress(as_llmc(range(100))), "Unpack token files"),
        ("a.bin", as_llmc([5, 300]), "id 300, but the tokenizer has 257"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_damaged_file_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(Error, match=message):
        prepared(save(tmp_path / name, content), skip_broken=True)


@pytest.mark.parametrize(
    ("name", "layout"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_the_limit_on_a_record(tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 200_000)
    assert documents_in(save(tmp_path / name, layout % ("x" * 199_000))) == ["x" * 199_000]
    with pytest.raises(Error, match=r"line \d: the record is longer than the limit"):
        documents_in(save(tmp_path / name, layout % ("x" * 900_000)))


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("a.txt", "".join, {}),
        ("a.txt", lambda texts: "".join(texts[:150]) + "<|>" + "".join(texts[150:]), {"separator": "<|>"}),
        ("a.json", json.dumps, {}),
        ("a.json", lambda texts: json.dumps({"data": [{"text": text} for text in texts], "version": 2}), {}),
        ("a.arrow", lambda texts: as_arrow({"text": texts}), {}),
    ],
    ids=["text", "separators", "array", "wrapped", "arrow"],
)
def test_a_file_on_one_line_is_streamed(tmp_path, monkeypatch, name, layout, options):
    monkeypatch.setattr(json_records, "LONGEST_WHOLE_WRAPPER", 1 << 20)
    path = save(tmp_path / name, layout(["word " * 20_000] * 300))
    tracemalloc.start()
    try:
        size = sum(len(piece) for pieces in read_documents(settings(path, **options)) for piece in pieces)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 30_000_000
    assert peak < size / 3


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_object_around_the_records_reads_like_a_short_one(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_records, "READ_CHARS", 7)
    monkeypatch.setattr(json_records, "LONGEST_WHOLE_WRAPPER", 100)
    wrapper = {"about": {"year": 1}, "data": [{"text": text} for text in DOCUMENTS], "version": "2"}
    assert documents_in(save(tmp_path / "a.json", json.dumps(wrapper, indent=indent))) == DOCUMENTS
    with pytest.raises(Error, match="more follows the list of records"):
        documents_in(save(tmp_path / "a.json", json.dumps(wrapper | {"test": [{"text": "a"}]}, indent=indent)))
    with pytest.raises(Error, match="not valid JSON"):
        documents_in(save(tmp_path / "a.json", json.dumps(wrapper, indent=indent)[:-1]))


def test_token_files_of_nanogpt_and_llmc_keep_their_ids_and_split(tmp_path):
    train, val = np.arange(5000) % 257, np.arange(300)[::-1] % 257
    save(tmp_path / "nano/train.bin", train.astype("<u2").tobytes())
    save(tmp_path / "nano/val.bin", val.astype("<u2").tobytes())
    save(tmp_path / "nano/prepare.py", "print('not text to train on')")
    save(tmp_path / "llmc/web_train_000001.bin", as_llmc(train[:1234]))
    save(tmp_path / "llmc/web_train_000002.bin", as_llmc(train[1234:]))
    save(tmp_path / "llmc/web_val_000000.bin", as_llmc(val))
    for folder in ("nano", "llmc"):
        corpus = prepared(tmp_path / folder)
        assert np.array_equal(stored(corpus, "train"), train)
        assert np.array_equal(stored(corpus, "val"), val)
    with pytest.raises(Error, match=r"Set data.tokenizer to the one that made them"):
        prepared(tmp_path / "nano", tokenizer="bpe")


def test_zstd_may_have_a_long_window(tmp_path):
    """RFC 8878: the magic number, no flags, a window of 2**31 bytes, and one last, raw block of 2 bytes."""
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]) + bytes([2 << 3 | 1, 0, 0]) + b"hi"
    assert documents_in(save(tmp_path / "a.txt.zst", frame)) == ["hi"]

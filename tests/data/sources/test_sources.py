"""Folders, globs, named datasets, web servers and the Hub."""

import gzip
import hashlib
import os
import sysconfig
from pathlib import Path

import pytest
from corpora import as_jsonl, as_parquet, documents_in, prepared, prose, save, settings, stored

from gptjax import Error
from gptjax.data.sources import listing as sources
from gptjax.data.sources import local_files, named, remote

DOCUMENTS = prose(400)


def test_a_folder_is_read_in_order_and_its_strays_are_listed(tmp_path):
    folder = tmp_path / "my [données]"
    for name, content in {
        "b/two.md": "two",
        "a.txt": "one",
        "c": "three",
        "empty.txt": " \n",
        ".DS_Store": "x",
        ".git/config": "x",
        "photo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "weights.bin": b"\x01\x02",
    }.items():
        save(folder / name, content)
    (folder / "b/loop").symlink_to(folder)
    assert documents_in(folder) == ["one", "two", "three"]
    skipped = prepared(folder).skipped
    assert {reason: [Path(place).name for place in found["examples"]] for reason, found in skipped.items()} == {
        "empty": ["empty.txt"],
        "binary": ["photo.png", "weights.bin"],
        "hidden": [".DS_Store", ".git"],
    }
    assert documents_in(folder / "*.txt") == ["one"]
    assert documents_in(folder / "**/t*.md")[0] == "two"


def test_a_folder_of_code_can_be_read_as_text(tmp_path):
    save(tmp_path / "package.json", '{"name": "a", "main": "b"}')
    save(tmp_path / "sound.raw", bytes([1, 0, 2, 0]) * 50)
    assert documents_in(tmp_path, format="text") == ['{"name": "a", "main": "b"}']


def test_a_datasets_readme_is_not_part_of_it(tmp_path):
    save(tmp_path / "README.md", "About this set")
    save(tmp_path / "data/a.jsonl", as_jsonl(["one"]))
    assert documents_in(tmp_path) == ["one"]


def test_a_corpus_may_have_the_name_of_our_manifest(tmp_path):
    save(tmp_path / "corpus.json", as_jsonl(DOCUMENTS))
    assert prepared(tmp_path).documents == len(DOCUMENTS)


@pytest.mark.parametrize("tokenizer", ["byte", "bpe", "char"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("novle.txt", "matches no file.*Did you mean novel.txt"),
        ("*.csv", "matches no file"),
        ("bare", "no files in"),
        ("novel.txt", "no text in .*novel.txt"),
        ("nulls.jsonl", "no text in .*empty"),
        ("strays", "no text in .*hidden"),
    ],
)
def test_a_missing_or_empty_source_is_refused_with_nothing_written(tmp_path, cache, source, message, tokenizer):
    save(tmp_path / "novel.txt", "")
    save(tmp_path / "nulls.jsonl", as_jsonl([None, ""]))
    save(tmp_path / "strays/.hidden", "text")
    (tmp_path / "bare").mkdir()
    with pytest.raises(Error, match=message):
        prepared(tmp_path / source, out=tmp_path / "out", tokenizer=tokenizer)
    assert not (tmp_path / "out").exists()
    assert not list(cache.iterdir())


def test_python_stdlib_is_the_library_without_its_tests():
    root = Path(sysconfig.get_path("stdlib"))
    names = [Path(file.path).relative_to(root) for file in sources.find_files("python_stdlib", settings("x"))]
    assert Path("json/decoder.py") in names
    assert not {"site-packages", "test", "idle_test"} & {part for name in names for part in name.parts}


def test_tiny_shakespeare_is_downloaded_once_and_checked(web, monkeypatch, tmp_path):
    monkeypatch.setenv("GPTJAX_DATA", str(tmp_path))
    monkeypatch.setattr(named, "TINY_SHAKESPEARE_URL", f"{web.url}/input.txt")
    monkeypatch.setattr(named, "TINY_SHAKESPEARE_SHA256", hashlib.sha256(b"First Citizen").hexdigest())
    with pytest.raises(Error, match=r"404.*GPTJAX_DATA"):
        documents_in("tiny_shakespeare")
    web.files["input.txt"] = b"First Citizen"
    assert documents_in("tiny_shakespeare") == ["First Citizen"]
    web.files.clear()
    assert documents_in("tiny_shakespeare") == ["First Citizen"]
    save(tmp_path / "tiny_shakespeare.txt", "Second Citizen")
    with pytest.raises(Error, match="checksum differs"):
        documents_in("tiny_shakespeare")


@pytest.mark.parametrize("hashed", [True, False])
def test_a_changed_file_is_never_served_from_the_cache(tmp_path, monkeypatch, hashed):
    monkeypatch.setattr(local_files, "_HASHED_BYTES", 1000 * hashed)
    path = save(tmp_path / "a.txt", "a" * 200)
    before, first = path.stat(), prepared(path)
    assert prepared(path).path == first.path
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of a file system is coarse.
        save(path, "b" * 200)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stored(prepared(path), "train")[0] == ord("b")


FILES = {
    "a b.jsonl.gz": gzip.compress(as_jsonl(DOCUMENTS).encode()),
    "a.parquet": as_parquet({"text": DOCUMENTS, "url": DOCUMENTS}, row_group_size=50),
}


@pytest.mark.parametrize("name", FILES)
def test_a_url_is_read_through_dropped_connections_and_rate_limits(web, name):
    web.files, web.drop_after, web.limit_every = FILES, 5000, 3
    assert documents_in(f"{web.url}/{name.replace(' ', '%20')}?download=true") == DOCUMENTS
    assert set(web.faults) == {"dropped", "limited"}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("lacking", ["ranges", "etags"])
def test_a_plain_server_will_do(web, name, lacking):
    web.files = FILES
    setattr(web, lacking, False)
    assert documents_in(f"{web.url}/{name}") == DOCUMENTS


@pytest.mark.parametrize("etags", [True, False])
def test_a_changed_url_is_never_served_from_the_cache(web, etags):
    web.etags = etags
    for letter in b"ab":
        web.files["a.txt"] = bytes([letter]) * 200
        assert stored(prepared(f"{web.url}/a.txt"), "train")[0] == letter


def test_a_file_that_changes_between_two_connections_is_refused(web):
    web.files["a.txt"], web.drop_after = b"a" * 2000, 1000
    with remote.HttpFile(f"{web.url}/a.txt", 2000) as file:
        file.read(1000)
        web.files["a.txt"] = b"b" * 2000
        with pytest.raises(Error, match="changed while it was being read"):
            file.read(1000)


def test_a_server_that_never_delivers_gets_a_message(web):
    web.files = {"page.txt": b"<html>Sign in</html>", "a.txt": b"text " * 100}
    for name, message in [("none.txt", "404"), ("page.txt", "is a web page")]:
        with pytest.raises(Error, match=message):
            prepared(f"{web.url}/{name}")
    web.ranges, web.drop_after = False, 10
    with pytest.raises(Error, match="keeps breaking off"):
        prepared(f"{web.url}/a.txt")
    web.limit_every = 1
    with pytest.raises(Error, match="429"):
        prepared(f"{web.url}/a.txt")


def test_max_tokens_stops_the_download(web, small_parts):
    web.files["large.jsonl"] = as_jsonl(DOCUMENTS).encode() * 300
    assert prepared(f"{web.url}/large.jsonl", max_tokens=5000).train_tokens == 5000
    assert web.sent < len(web.files["large.jsonl"]) / 5


@pytest.mark.parametrize(
    ("path", "expected"),
    [("", "abcde"), ("/data", "abcd"), ("/data/*.jsonl", "abc"), ("/data/b.jsonl", "b"), ("@main/**/[de]*", "abcde")],
)
def test_a_hub_dataset_is_a_folder(web, path, expected):
    for name in ("data/a", "data/b", "data/c", "data/more/d", "e"):
        web.files[f"owner/set/{name}.jsonl"] = as_jsonl([name[-1]]).encode()
    web.files |= {"owner/set/README.md": b"About", "owner/set/.gitattributes": b"*"}
    web.limit_every = 4
    assert "".join(documents_in(f"hf://datasets/owner/set{path}")) == expected

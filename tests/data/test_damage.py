"""Damage to prepared data: noticed before it is read, and mended by the command that made it."""

import json
import shutil
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from corpora import as_jsonl, contents, flip, prepared, prose, save, settings, stored

from gptjax import Error
from gptjax.data import is_sound, manifest, open_corpus, prepare
from gptjax.data.preparation import folders, merging, parts
from gptjax.data.preparation import source as preparation
from gptjax.system.errors import Outage
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version
RELEASED = Path(__file__).parents[1] / "fixtures/0.1.0"
SHARD = "train-000001.tokens"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Three shards of five blocks, in a corpus that is taken for too large to read at a start."""
    monkeypatch.setattr(merging, "SHARD_TOKENS", 9000)
    monkeypatch.setattr(folders, "_QUICK_BYTES", 0)
    return save(tmp_path / "a.jsonl", as_jsonl(prose(120)))


def read(corpus, start=0, count=None):
    """Training tokens, once the copies that they set off are made."""
    try:
        return corpus.sources[0].read(np.array([start]), count or len(corpus.sources[0]))[0]
    finally:
        for thread in threading.enumerate():
            if thread.name == "gptjax-shards":
                thread.join()


def refusal(work):
    with pytest.raises(Error) as caught:
        work()
    assert not isinstance(caught.value, Outage)
    return str(caught.value)


def test_the_checksums_are_as_documented(source):
    folder = Path(prepared(source).path)
    digest, content = (
        json.loads((folder / "corpus.json").read_text())["train"]["shards"][1],
        (folder / SHARD).read_bytes(),
    )
    expected = [zlib.crc32(digest.encode() + content[at : at + 4096]) for at in range(0, 18_000, 4096)]
    assert np.fromfile(folder / f"{SHARD}.crc32", "<u4").tolist() == expected


@pytest.mark.parametrize("token", [0, 2047, 2048, 8999])
def test_a_bit_that_flips_under_a_run_is_never_read_and_the_same_command_rebuilds(source, capsys, token):
    corpus = prepared(source)
    folder, expected = Path(corpus.path), read(corpus)
    before = contents(folder)
    flip(folder / SHARD, 16 * token)
    assert prepared(source).fingerprint == corpus.fingerprint  # A start reads no shard.
    assert np.array_equal(read(corpus, 14_000, 64), expected[14_000:14_064])
    with pytest.raises(Outage, match=f"{SHARD} is damaged. Run the same command"):
        read(corpus, 9000 + token - 1, 2)
    assert not is_sound(folder)
    assert np.array_equal(read(prepared(source)), expected)
    assert f"{SHARD} is damaged. Preparing the data again" in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.parametrize("mixed", [False, True])
def test_any_damaged_or_lost_file_of_small_data_in_the_cache_is_rebuilt_at_the_start(tmp_path, cache, mixed):
    names = [str(save(tmp_path / f"{n}.jsonl", as_jsonl(prose(4, seed=n)))) for n in range(1 + mixed)]
    options = {"tokenizer": "char", "mixture": tuple(names) if mixed else ()}
    fingerprint, before = prepared(names[0], **options).fingerprint, contents(cache)
    for name in before:
        version = [lambda path: flip(path, 8 * len('{\n  "format_version": ') + 1)] * name.endswith(".json")  # To 3.
        for harm in (flip, Path.unlink, *version * (not mixed)):
            harm(cache / name)
            assert prepared(names[0], **options).fingerprint == fingerprint
            assert contents(cache) == before, name


def test_no_bit_of_the_manifest_or_the_vocabulary_flips_unnoticed(tmp_path):
    folder = Path(prepared(save(tmp_path / "a.txt", "abc" * 99), tokenizer="char").path)
    vocabulary = folder / "tokenizer/gptjax_tokenizer.json"
    letters = vocabulary.read_bytes().index(b"abc")
    manifest_bits = range(0, 8 * (folder / "corpus.json").stat().st_size, 5)
    for path, bits in [(folder / "corpus.json", manifest_bits), (vocabulary, range(8 * letters, 8 * letters + 24))]:
        for bit in bits:
            flip(path, bit)
            assert not is_sound(folder), bit
            flip(path, bit)
    assert is_sound(folder)


@pytest.mark.parametrize("marked", [True, False])
def test_the_users_own_data_names_the_file_and_a_fix_that_works(source, tmp_path, marked):
    prepared(source, out := tmp_path / "out")
    save(out / "parts/notes.txt", "mine"), save(out / "tokenizer/notes.txt", "mine")
    before = contents(out)
    flip(out / SHARD), flip(out / "train-000002.tokens")
    message = refusal(lambda: read(prepared(out)))
    assert f"{out / SHARD} is damaged" in message and "`gptjax prepare` again" in message and f"--out={out}" in message
    assert refusal(lambda: prepared(out)) == message
    if not marked:  # As when the trainer may only read.
        (out / f"{SHARD}.damaged").unlink()
    prepare(settings(source), out=out, verify=not marked)
    assert contents(out) == before


def test_a_shard_that_is_restored_from_a_copy_is_used_again(source, tmp_path):
    expected = stored(prepared(source, out := tmp_path / "out"), "train")
    flip(out / SHARD)
    refusal(lambda: read(open_corpus(out)))
    flip(out / SHARD)
    assert np.array_equal(read(open_corpus(out)), expected)
    assert not list(out.glob("*.damaged"))


def test_damaged_checksums_do_not_condemn_sound_tokens(source, capsys):
    corpus = prepared(source)
    flip(f"{corpus.path}/{SHARD}.crc32")
    assert np.array_equal(read(open_corpus(corpus.path)), stored(corpus, "train"))
    assert f"{SHARD}.crc32 is damaged" in capsys.readouterr().err
    assert not list(Path(corpus.path).glob("*.damaged"))


def test_released_data_is_checked_by_its_digests(tmp_path):
    folder = shutil.copytree(RELEASED / "prepared", tmp_path / "old")
    assert np.array_equal(read(open_corpus(folder)), np.fromfile(folder / "train-000000.tokens", "<u2"))
    flip(folder / "train-000000.tokens")
    assert "train-000000.tokens is damaged" in refusal(lambda: read(open_corpus(folder), 0, 2))


def test_large_released_data_gains_checksums_by_the_command_that_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(manifest, "_DIGESTED_BYTES", 0)
    folder = shutil.copytree(RELEASED / "prepared", tmp_path / "old")
    fingerprint = prepared(folder, tokenizer="bpe").fingerprint
    assert f"--config.data.source={folder} --out={folder}" in capsys.readouterr().err
    assert prepare(settings(folder, tokenizer="bpe"), out=folder, verify=True).fingerprint == fingerprint
    assert "lacks checksums" not in capsys.readouterr().err
    flip(folder / "train-000000.tokens")
    refusal(lambda: read(open_corpus(folder)))


@pytest.mark.parametrize("pattern", ["parts/train/*1.npz", "parts/train/*1.json", SHARD])
def test_work_that_is_damaged_after_a_kill_is_done_again(source, tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(parts, "PART_CHARS", 8000)
    prepared(source, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(preparation, "write_sealed" if pattern == SHARD else "merge", lambda *_: 1 / 0)
        prepared(source, tmp_path / "out")
    flip(min((tmp_path / "out").glob(pattern)))
    prepared(source, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_run_outlives_its_cache(source, cache):
    corpus = prepared(source)
    train, val = stored(corpus, "train"), stored(corpus, "val")
    shutil.rmtree(cache)
    assert np.array_equal(read(corpus), train)
    assert np.array_equal(corpus.validation.read(np.array([0]), len(val))[0], val)
    with pytest.raises(Outage, match="is missing"):  # As the next run of a sweep finds it.
        open_corpus(corpus.path, settings(source), remade=True)


def test_a_run_with_too_many_shards_to_hold_stops_until_they_are_rebuilt(source, cache, monkeypatch):
    monkeypatch.setattr("gptjax.data.corpus._HELD_SHARDS", 1)
    corpus = prepared(source)
    shutil.rmtree(cache)
    with pytest.raises(Outage, match="is missing"):
        read(corpus)
    assert prepared(source).fingerprint == corpus.fingerprint


def test_preparing_outlives_its_cache(source, cache, tmp_path, monkeypatch):
    expected = prepared(source, tmp_path / "whole").fingerprint
    deletions = [cache]
    monkeypatch.setattr(preparation, "_require_unchanged", lambda *_: deletions and shutil.rmtree(deletions.pop()))
    assert prepared(source).fingerprint == expected


@pytest.mark.parametrize("copied", [False, True], ids=["prepared there", "copied there"])
def test_damage_on_a_bucket_is_noticed_and_mended(source, bucket, gcs_server, copied):
    local, out = prepared(source), f"{bucket}/run/data"
    start = local.path if copied else source
    corpus = prepared(start, out, cache_gb=0)
    content = bytearray((shard := as_path(out) / SHARD).read_bytes())
    content[5000] ^= 1
    shard.write_bytes(bytes(content))
    gcs_server.downloads.clear()
    assert np.array_equal(read(corpus, 9000, 64), stored(local, "train")[9000:9064])
    assert max(size for name, size in gcs_server.downloads if name.endswith(".tokens")) == 4096
    with pytest.raises(Outage, match=f"{shard} is damaged"):
        read(corpus, 9000 + 2490, 64)
    assert not is_sound(out)
    assert np.array_equal(read(prepared(start, out, cache_gb=0)), stored(local, "train"))


def test_a_bucket_that_refuses_proves_no_damage(source, bucket, gcs_server):
    corpus, name = prepared(source, f"{bucket}/data", cache_gb=0), bucket.removeprefix("gs://")
    before = dict(gcs_server.buckets[name])
    for part in (".tokens", "corpus.json", "gptjax_tokenizer.json"):
        gcs_server.meddlers[name] = lambda _, path, part=part: (403, "No") if part in path else None
        assert "damaged" not in refusal(lambda: read(prepared(source, corpus.path, cache_gb=0)))
    assert gcs_server.buckets[name] == before


def test_a_damaged_copy_of_a_buckets_shard_is_replaced(source, bucket, cache, capsys):
    expected, corpus = stored(prepared(source), "train"), prepared(source, f"{bucket}/data")
    read(corpus)
    copy = cache / "shards" / f"{corpus.sources[0].shards[1].digest}.tokens"
    flip(copy)
    assert np.array_equal(read(corpus), expected)
    assert f"{copy} is damaged" in capsys.readouterr().err
    assert np.array_equal(np.fromfile(copy, "<u2"), expected[9000:18_000])

"""Sources and prepared data on a bucket, and each host's copies of the shards."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from corpora import as_jsonl, as_parquet, contents, documents_in, prepared, prose, save, settings
from gcs_emulator import OLD_GCSFS

from gptjax import Error
from gptjax.data import TrainLoader, open_corpus
from gptjax.data.preparation import folders
from gptjax.data.preparation.folders import claim
from gptjax.data.sources import remote_files
from gptjax.system.bucket import filesystem
from gptjax.system.files import as_path

DOCUMENTS = prose(200)
SHARD_BYTES = 18_000


@pytest.fixture
def source(tmp_path, small_parts):
    return save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS))


def objects(gcs_server, bucket, prefix):
    found = gcs_server.buckets[bucket.removeprefix("gs://")]
    return {name.removeprefix(prefix): content for name, (content, _) in found.items() if name.startswith(prefix)}


def inputs(corpus, step):
    """A batch, once the copies that it sets off are made."""
    batch = TrainLoader(corpus, context_length=64, batch_size=24, seed=0).batch(step)
    for thread in threading.enumerate():
        if thread.name == "gptjax-shards":
            thread.join()
    return batch.inputs_BT


def test_a_bucket_is_a_source(bucket):
    folder = as_path(bucket) / "raw [1]"
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(as_jsonl(DOCUMENTS[:100]).encode()))
    (folder / "b/é.parquet").write_bytes(as_parquet({"text": DOCUMENTS[100:]}))
    (folder / ".hidden").write_bytes(b"x")
    assert documents_in(folder) == DOCUMENTS
    assert documents_in(f"{bucket}/**/*.parquet") == documents_in(folder / "b/é.parquet") == DOCUMENTS[100:]
    first = prepared(folder)
    (folder / "a.jsonl.gz").write_bytes(as_jsonl(["other"]).encode())
    assert (first.documents, prepared(folder).documents) == (200, 101)
    with pytest.raises(Error, match="no files in"):
        prepared(f"{bucket}/none")


def test_an_object_with_content_encoding_gzip_is_read_whole(bucket, monkeypatch):
    def upload(name, text):  # As `gcloud storage cp --gzip-local-all` does.
        encoding = {"content_encoding": "gzip"}
        filesystem().pipe_file(f"{bucket}/{name}", content := gzip.compress(text.encode()), fixed_key_metadata=encoding)
        return len(content)

    size = upload("a.txt", text := " ".join(DOCUMENTS))
    assert documents_in(f"{bucket}/a.txt") == [text]
    assert documents_in(f"{bucket}/a.txt", reading_rules=1) == [text[:size]]
    assert prepared(f"{bucket}/a.txt", reading_rules=1).bytes < prepared(f"{bucket}/a.txt").bytes == len(text)
    monkeypatch.setattr(remote_files, "_FETCHED_BYTES", 1000)
    assert upload("a.jsonl", as_jsonl(prose(2000))) > 2 << 16  # It takes several requests.
    assert documents_in(f"{bucket}/a.jsonl") == prose(2000)


def test_the_client_is_the_one_that_users_have(bucket):
    assert type(filesystem()).__name__ == ("GCSFileSystem" if OLD_GCSFS else "ExtendedGcsFileSystem")


def test_a_missing_bucket_gets_a_message(bucket, source):
    with pytest.raises(Error, match=f"{bucket}-none.*bucket's name"):
        prepared(source, f"{bucket}-none/data")


def test_shares_on_a_bucket_give_the_same_bytes(bucket, gcs_server, source, tmp_path):
    prepared(source, tmp_path / "local")
    assert [prepared(source, f"{bucket}/data", (index, 2)).complete for index in (1, 0)] == [False, True]
    assert objects(gcs_server, bucket, "data/") == contents(tmp_path / "local")


@pytest.mark.slow
def test_64_shares_that_start_together_write_no_object_twice_in_a_second(bucket, gcs_server, source, tmp_path):
    gcs_server.hasty[bucket[5:]], waiting, started = [], threading.Barrier(64, timeout=60), threading.local()

    def together(folder, key):
        if not hasattr(started, "already"):  # Each has found the folder empty before any has written to it.
            started.already = waiting.wait()
        claim(folder, key)

    prepared(source, tmp_path / "local", tokenizer="char")
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(64) as pool:
        patch.setattr(folders, "claim", together)
        list(pool.map(lambda index: prepared(source, f"{bucket}/data", (index, 64), tokenizer="char"), range(64)))
    assert gcs_server.hasty[bucket[5:]] == []
    assert objects(gcs_server, bucket, "data/") == contents(tmp_path / "local")


def test_prepared_data_is_uploaded_but_never_copied_from_a_bucket(bucket, gcs_server, source, tmp_path):
    local = prepared("unused", mixture=(str(source), str(save(tmp_path / "b.txt", "text " * 2000))))
    uploaded = prepared(local.path, f"{bucket}/data")
    assert (uploaded.path, uploaded.fingerprint) == (f"{bucket}/data", local.fingerprint)
    for out in (f"{bucket}/run/data", tmp_path / "run"):
        assert prepared(uploaded.path, out).path == uploaded.path
    assert not objects(gcs_server, bucket, "run/")
    assert np.array_equal(inputs(uploaded, 1), inputs(local, 1))


@pytest.mark.parametrize("room", [0, 2, 100])
def test_copies_stay_within_the_budget_and_none_is_fetched_twice(bucket, gcs_server, source, cache, room):
    local = prepared(source, max_tokens=2 * SHARD_BYTES)  # No shard is so short that a window's blocks are all of it.
    prepared(source, f"{bucket}/data", max_tokens=2 * SHARD_BYTES)
    corpus = open_corpus(f"{bucket}/data", settings("unused", cache_gb=(room * SHARD_BYTES + 1) / 1e9))
    for step in (1, 2, 3):
        assert np.array_equal(inputs(corpus, step), inputs(local, step))
    copied = sum(path.stat().st_size for path in cache.glob("shards/*"))
    assert copied <= room * SHARD_BYTES
    assert copied >= min(2 * corpus.train_tokens, (room - 1) * SHARD_BYTES + 1)
    assert sum(size for name, size in gcs_server.downloads if name.endswith(".tokens") and size > 2 * 4096) == copied
    gcs_server.downloads.clear()
    inputs(open_corpus(f"{bucket}/data", settings("unused", cache_gb=room * SHARD_BYTES / 1e9)), 1)
    assert any(name.endswith(".tokens") for name, _ in gcs_server.downloads) == (room < 100)


def test_another_corpus_takes_the_place_of_old_copies(bucket, source, tmp_path, cache):
    for index, path in enumerate((source, save(tmp_path / "b.jsonl", as_jsonl(prose(200, seed=1))))):
        corpus = prepared(path, f"{bucket}/{index}", cache_gb=2.01 * SHARD_BYTES / 1e9)
        inputs(corpus, 1)
        copies = {path.stem for path in cache.glob("shards/*")}
        assert copies
        assert copies <= {shard.digest for shard in corpus.sources[0].shards}


def test_a_copy_that_is_cut_short_is_replaced(bucket, source, cache):
    expected = inputs(prepared(source), 1)
    corpus = prepared(source, f"{bucket}/data")
    copy = save(cache / "shards" / f"{corpus.sources[0].shards[0].digest}.tokens", b"\0\0")
    assert np.array_equal(inputs(corpus, 1), expected)
    assert copy.stat().st_size == SHARD_BYTES

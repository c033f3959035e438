"""Reading as many shards as FineWeb has, with few files open."""

import gc
import os
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from gptjax import Error
from gptjax.data import shards
from gptjax.data.shard_cache import ShardCache
from gptjax.data.shards import Shard, Tokens

resource = pytest.importorskip("resource")
SIZE = 16
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the maps from /proc")


def counting(folder, count):
    """Shards whose tokens count up."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index}.tokens" for index in range(count)]
    for path, tokens in zip(paths, np.arange(count * SIZE, dtype="<u2").reshape(count, SIZE), strict=True):
        path.write_bytes(tokens.tobytes())
    return [Shard(str(path), SIZE, np.dtype("<u2"), sha256(path.read_bytes()).hexdigest()[:32]) for path in paths]


def read_all(tokens, seed):
    """Shuffled windows, each across the edge of two shards."""
    starts = np.random.default_rng(seed).permutation(len(tokens.shards) - 1) * SIZE + 3
    np.testing.assert_array_equal(tokens.read(starts, SIZE), starts[:, None] + np.arange(SIZE))


def maps(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.fixture
def few_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 16, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(("count", "copies"), [(300, False), (3000, False), (300, True)])
def test_each_shard_is_opened_once_under_a_low_limit_on_open_files(tmp_path, monkeypatch, few_files, count, copies):
    """10 and 100 billion tokens' worth, and a host's copies of those in a bucket."""
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path))
    local = counting(tmp_path / "shards", count)
    tokens = Tokens(local)
    if copies:
        for shard in local:
            os.rename(shard.path, tmp_path / "shards" / f"{shard.digest}.tokens")
        remote = [shard._replace(path=f"gs://bucket/{shard.digest}") for shard in local]
        monkeypatch.setattr(ShardCache, "_want", lambda *_: None)
        monkeypatch.setattr("gptjax.data.shard_cache.filesystem", lambda: pytest.fail("it went to the bucket"))
        tokens = Tokens(remote, ShardCache(10**9, remote).fill)
    read_all(tokens, seed=0)
    (tmp_path / "shards").rename(tmp_path / "moved")  # None can be opened again.
    read_all(tokens, seed=1)


@needs_linux
def test_maps_stay_within_their_limit_and_go_with_the_corpus(tmp_path, monkeypatch):
    gc.collect()  # Earlier tests' maps.
    monkeypatch.setattr(shards, "_MOST_MAPS", shards.live_maps() + 20)
    tokens = Tokens(counting(tmp_path, 30))
    read_all(tokens, seed=0)
    assert maps(tmp_path) == 20
    del tokens
    assert maps(tmp_path) == 0


def test_a_shard_that_was_cut_short_is_refused_until_it_is_whole(tmp_path):
    tokens = Tokens(counting(tmp_path, 2))
    os.truncate(tmp_path / "1.tokens", 2)
    with pytest.raises(Error, match=r"1\.tokens is damaged"):
        read_all(tokens, seed=0)
    (tmp_path / "1.tokens").write_bytes(np.arange(SIZE, 2 * SIZE, dtype="<u2").tobytes())
    read_all(tokens, seed=0)

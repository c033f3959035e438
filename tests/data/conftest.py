"""Gives each data test a cache of its own, and a web server or tiny parts where it asks."""

import threading
import time
from types import SimpleNamespace

import pytest
from web_server import WebServer

from gptjax.data.preparation import merging, parts, passages
from gptjax.data.sources import remote


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GPTJAX_CACHE", str(folder))
    return folder


@pytest.fixture
def small_parts(monkeypatch):
    """Kilobytes of text then take the paths that gigabytes do."""
    monkeypatch.setattr(parts, "PART_CHARS", 4000)
    monkeypatch.setattr(passages, "GROUP_BYTES", 20_000)
    monkeypatch.setattr(passages, "PASSAGE_CHARS", 3000)
    monkeypatch.setattr(merging, "SHARD_TOKENS", 9000)


@pytest.fixture
def web(monkeypatch):
    import huggingface_hub.constants  # noqa: F401  It reads HF_ENDPOINT once, and models must still download.

    server = WebServer()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.0001)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    yield server
    server.shutdown()
    server.server_close()

"""Which files are data: not our own, not the validation source's, and under any name."""

import os
import socket

import numpy as np
import pytest
from corpora import as_jsonl, documents_in, prepared, prose, save, settings, texts

from gptjax import Error
from gptjax.data import open_corpus, prepare
from gptjax.data.shard_cache import ShardCache
from gptjax.data.sources import hub
from gptjax.system.bucket import filesystem
from gptjax.system.errors import Outage
from gptjax.system.files import as_path, write_atomic, write_json

DOCUMENTS = prose(20)
AWKWARD = "a [0-9] *?{b,c}\\d %41 #1 日本"


def put(folder, files):
    for name, content in files.items():
        write_atomic(folder / name, content.encode())


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    return as_path(request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path)


@pytest.mark.one_version
def test_what_gptjax_wrote_inside_a_source_is_not_data(root):
    put(root, {"a.txt": "one", "runs/b.txt": "two", "theirs/run.json": '"three"', "theirs/sweep.json": '"four"'})
    for name in ("runs/begun/run.json", "runs/planned/sweep.json", "prepared/preparation.json"):
        write_json(root / name, {}, 1)
    ours = ["runs/begun/log.txt", "runs/report.html", "runs/runs.csv", "prepared/tokenizer/a.txt"]
    ours += [f"runs/hurt/{name}" for name in ("run.json", "config.json", "tokenizer/a.txt", "metrics.jsonl")]
    put(root, dict.fromkeys([*ours, "export/config.json", "export/model.safetensors", "export/merges.txt"], "ours"))
    assert documents_in(root) == ["one", "two", "three", "four"]
    assert documents_in(f"{root}/**/*.txt") == ["one", "two"]
    assert documents_in(root / "runs/begun/log.txt") == ["ours"]


@pytest.mark.one_version
def test_the_work_directory_and_the_cache_are_left_out_before_they_bear_a_sign(tmp_path, monkeypatch):
    put(tmp_path, {"a.jsonl": as_jsonl(DOCUMENTS), "run/log.txt": "Starting", "cache/downloads/b.txt": "ours"})
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    assert prepare(settings(tmp_path), workdir=tmp_path / "run").documents == len(DOCUMENTS)


@pytest.mark.one_version
def test_the_source_may_be_the_work_directory_itself(tmp_path):
    write_json(tmp_path / "run.json", {}, 1)
    put(tmp_path, dict.fromkeys(["config.json", "metrics.jsonl", "checkpoints/1/a", "tensorboard/a"], "ours"))
    save(tmp_path / "novel.txt", "text")
    assert documents_in(tmp_path) == ["text"]


@pytest.mark.one_version
@pytest.mark.parametrize("mixed", [False, True])
def test_the_validation_file_is_left_out_by_whatever_way_it_is_reached(tmp_path, mixed):
    held, folder = save(tmp_path / "held/val.txt", "unseen"), tmp_path / "source"
    save(folder / "a.jsonl", as_jsonl(DOCUMENTS))
    (folder / "soft.txt").symlink_to(held)
    (folder / "through").symlink_to(held.parent)
    os.link(held, folder / "hard.txt")
    (tmp_path / "alias").symlink_to(held.parent)
    mixture = {"mixture": (str(folder), f"{folder}/*")} if mixed else {}
    corpus = prepared(folder, tmp_path / "out", val_source=str(tmp_path / "alias/val.txt"), **mixture)
    for member in [open_corpus(path) for path in (tmp_path / "out").glob("source-*")] if mixed else [corpus]:
        assert (texts(member, "train"), texts(member, "val")) == (DOCUMENTS, ["unseen"])


def test_a_path_that_exists_is_no_glob(root, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path_factory.mktemp("odd") / AWKWARD))
    put(root, {f"{AWKWARD}/{AWKWARD}.txt": "odd " * 99, "x[12]/a.txt": "meant", "x1/a.txt": "globbed"})
    assert documents_in(root / "x[12]") == documents_in(f"{root}/x[12]/*.txt") == ["meant"]
    assert documents_in(f"{root}/x[13]") == ["globbed"]
    assert documents_in(root / AWKWARD / f"{AWKWARD}.txt") == ["odd " * 99]
    others = {"out1/parts/train/0000000-0000000.npz": "kept", "out1/.train-000000.tokens.0123abcd.partial": "kept"}
    put(root, others)
    for out in (root / "out[12]", root / f"out {AWKWARD}", None):
        corpus = prepared(prepared(root / AWKWARD, out).path)
        assert bytes(corpus.sources[0].read(np.array([0]), 4)[0].tolist()) == b"odd "
        assert "parts" not in [path.name for path in as_path(corpus.path).iterdir()]
    assert [(root / name).read_text() for name in others] == ["kept", "kept"]


def test_a_folder_made_in_the_console_is_empty(bucket, gcs_server, tmp_path):
    filesystem().pipe_file(f"{bucket}/marker", b"")
    objects = gcs_server.buckets[bucket.removeprefix("gs://")]
    content, about = objects.pop("marker")
    objects["out/"] = content, about | {"name": "out/"}
    assert prepared(save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS)), f"{bucket}/out").documents == len(DOCUMENTS)
    assert "out/" in objects


@pytest.mark.one_version
def test_making_room_in_the_cache_spares_the_users_files(cache):
    mine, old = save(cache / "shards/mine.tokens", bytes(99)), save(cache / f"shards/{'0' * 32}.tokens", bytes(99))
    os.utime(mine, (0, 0))
    assert ShardCache(100, [])._make_room(100)
    assert (mine.exists(), old.exists()) == (True, False)


@pytest.mark.one_version
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "gs://"}, "names no bucket"),
        ({"source": "gs://*/a"}, "names no bucket"),
        ({"tokenizer": os.devnull}, "is a pipe or a device"),
        ({"mixture": ("toy_sentence",) * 2, "weights": (1e308, 1e308)}, "data.weights"),
        ({"shard": (0, 10**30)}, "at most 1,000,000"),
    ],
)
def test_absurd_input_is_refused(gcs_server, options, message):
    with pytest.raises(Error, match=message):
        prepared(**{"source": "toy_sentence"} | options)


def test_a_bucket_that_fails_in_the_middle_of_a_source_is_an_outage(bucket, gcs_server, monkeypatch):
    put(as_path(bucket), {"a.txt": "text"})
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)  # Its retries would take half a minute.
    for status, expected in [(503, Outage), (502, Outage), (403, Error)]:
        gcs_server.meddlers[bucket[5:]] = lambda _, path, status=status: (status, "No") if "alt=media" in path else None
        assert outcome(lambda: prepared(f"{bucket}/a.txt")) is expected


def outcome(work):
    with pytest.raises(Error) as caught:
        work()
    return type(caught.value)


def test_only_trouble_that_may_pass_is_an_outage(web, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert outcome(lambda: prepared(f"{refusing}/a.txt")) is Outage
    assert {outcome(lambda url=url: prepared(url)) for url in (f"{web.url}/none.txt", "http://")} == {Error}
    web.files, web.ranges, web.drop_after = {"a.txt": b"text " * 100}, False, 10
    assert outcome(lambda: prepared(f"{web.url}/a.txt")) is Outage
    web.limit_every = 1
    assert outcome(lambda: prepared("hf://datasets/owner/set")) is Outage
    for code, expected in [(socket.EAI_NONAME, Error), (socket.EAI_AGAIN, Outage)]:

        def fail(*_, code=code):
            raise socket.gaierror(code, "No answer")

        monkeypatch.setattr(socket, "getaddrinfo", fail)
        assert outcome(lambda: prepared(f"{web.url}/a.txt")) is expected


@pytest.mark.parametrize(("cause", "expected"), [(ConnectionRefusedError(), Outage), (OSError(28, "Full"), Error)])
def test_the_hubs_client_is_judged_by_the_cause(monkeypatch, cause, expected):
    def fail(*_, **__):
        raise RuntimeError from cause

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    assert outcome(lambda: hub.download_file("owner/model", "config.json")) is expected

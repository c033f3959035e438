"""A run whose data is damaged, or lies around it, resumes to the end of an unbroken one."""

import json
import shutil

import pytest
from runs import metrics, write_corpus

import gptjax
from gptjax.system.errors import Outage
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version


def flip(path):
    path.write_bytes(bytes([(content := path.read_bytes())[0] ^ 1]) + content[1:])


def test_a_run_inside_its_source_resumes_without_its_cache(train, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    write_corpus(tmp_path / "words.txt")
    (workdir := tmp_path / "run").mkdir()
    (workdir / "log.txt").write_text("Starting")
    train(workdir, data__source=str(tmp_path), train__stop_after=10)
    shutil.rmtree(tmp_path / "cache")
    train(workdir, data__source=str(tmp_path))
    assert metrics(workdir) == metrics(unbroken)


@pytest.mark.slow
def test_a_run_on_a_bucket_rebuilds_its_own_data(train, unbroken, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path))  # Another test's sound copy of the shard would serve.
    workdir = as_path(bucket) / "run"
    train(workdir, train__stop_after=10, data__cache_gb=0)
    flip(workdir / "data/train-000000.tokens")
    with pytest.raises(Outage, match=r"train-000000\.tokens is damaged"):
        train(workdir, data__cache_gb=0)
    train(workdir, data__cache_gb=0)
    assert metrics(workdir) == metrics(unbroken)


@pytest.mark.slow
def test_a_run_that_began_with_an_ignored_setting_resumes(train, run_file, tmp_path):
    source = gptjax.prepare(gptjax.load_config(run_file), tmp_path / "data").path
    with pytest.raises(gptjax.Error, match="max_tokens=500 has no effect"):
        train(tmp_path / "run", data__source=source, data__max_tokens=500)
    train(tmp_path / "run", data__source=source, train__stop_after=1)
    config = json.loads((path := tmp_path / "run/config.json").read_text())
    config["data"]["max_tokens"] = 500
    path.write_text(json.dumps(config))
    (tmp_path / "run/originals.json").unlink()  # The release that ignored it kept none.
    assert train(tmp_path / "run", data__source=source, data__max_tokens=500, train__stop_after=2).step == 2

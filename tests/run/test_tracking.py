import json
import sys
import time
import types

import pytest
from runs import metrics

import gptjax
from gptjax.config import Config, TrainConfig
from gptjax.run.tracking import tracker
from gptjax.storage.run.workdir import Workdir

OFFLINE = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true"}


def test_without_the_package_nothing_starts(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(gptjax.Error, match="pip install wandb"):
        train(tmp_path / "run", train__wandb_project="p")
    assert not (tmp_path / "run").exists()


@pytest.mark.one_version
def test_a_failing_service_does_not_cost_the_run(train, unbroken, tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    run = types.SimpleNamespace(log=refuse, finish=lambda exit_code: None)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run, Settings=dict))
    train(tmp_path, train__wandb_project="p", train__stop_after=3)
    assert metrics(tmp_path) == metrics(unbroken)[:3]
    assert capsys.readouterr().err.count("no route") == 1


def test_each_line_is_committed_as_it_is_logged(tmp_path, monkeypatch):
    """Given a step, wandb holds a line back until the next one, unless it is told to commit."""
    calls = []
    run = types.SimpleNamespace(log=lambda _, **options: calls.append(options), finish=lambda exit_code: None)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run, Settings=dict))
    with tracker(Config(train=TrainConfig(wandb_project="p")), Workdir(tmp_path)) as log:
        log({"step": 7, "loss": 1.0})
    assert calls == [{"step": 7, "commit": True}]


def logged(folder):
    """The records in an offline run's file: a LevelDB log, which is here shorter than one of its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start = next(folder.glob("*.wandb")).read_bytes(), 7
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : end])
        start = end


@pytest.mark.slow
def test_offline_logging_can_begin_on_a_resume_and_stays_one_run(train, unbroken, tmp_path, monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    train(tmp_path / "run", train__stop_after=2)
    try:
        for stop in (5, 10):
            train(tmp_path / "run", train__stop_after=stop, train__wandb_project="trial")
            time.sleep(stop == 5)  # Its folders are named by the second.
    finally:
        wandb.teardown()
    records = [record for folder in sorted(tmp_path.glob("run/wandb/offline-*")) for record in logged(folder)]
    lines = [
        {item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    expected = metrics(unbroken)[2:10]
    assert [(line["_step"], line["loss"]) for line in lines] == [(line["step"], line["loss"]) for line in expected]
    assert lines[-1]["val_loss"] == expected[-1]["val_loss"]
    runs = {(record.run.project, record.run.run_id) for record in records if record.HasField("run")}
    assert runs == {("trial", (tmp_path / "run/wandb_id.txt").read_text())}

"""Whole runs on one device: what they log, how they resume, and what they refuse."""

import itertools
import json
import math
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from runs import STEPS, metrics, snapshot, write_corpus

import gptjax


def before_batch(patch, nth, act):
    """`act` may replace the nth batch. That goes to the devices once the step before it is under way."""
    put, count = gptjax.Trainer.put, itertools.count(1)

    def wrapped(trainer, batch, *size):
        return put(trainer, (next(count) == nth and act(batch)) or batch, *size)

    patch.setattr(gptjax.Trainer, "put", wrapped)


def poison(batch):
    return batch._replace(weights_BT=batch.weights_BT * np.nan)


def test_the_log_has_every_step_and_the_model_learns(unbroken):
    lines = [json.loads(line) for line in (unbroken / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert all({"loss", "learning_rate", "grad_norm", "tokens_per_second"} <= line.keys() for line in lines)
    assert [line["step"] for line in lines if "val_loss" in line] == [10, 20]
    assert lines[0]["loss"] == pytest.approx(math.log(15), abs=0.1)
    assert lines[-1]["val_loss"] < lines[0]["loss"] - 0.3
    assert any((unbroken / "tensorboard").glob("events.out.tfevents.*"))


def test_the_last_validation_scores_each_token_of_the_split_once(unbroken, tmp_path):
    text, model = write_corpus(tmp_path / "words.txt").read_text(), gptjax.load(unbroken)
    ids = np.array(model.tokenizer.encode(text[int(0.9 * len(text)) :]))
    windows = np.resize(ids[:-1], (math.ceil((len(ids) - 1) / 16), 16))
    logits = np.asarray(model.logits(windows), np.float64).reshape(-1, 15)[: len(ids) - 1]
    nats = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]])
    last = metrics(unbroken)[-1]
    assert (last["val_loss"], last["val_bpb"]) == pytest.approx((nats, nats / math.log(2)), abs=1e-5)


@pytest.mark.optimized
def test_a_paused_run_equals_an_unbroken_one_bit_for_bit(train, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paused = train("relative", train__stop_after=7)
    assert (paused.step, paused.status) == (7, "paused")
    with (tmp_path / "relative/metrics.jsonl").open("a") as file:  # What a kill after the checkpoint leaves.
        file.write('{"step": 8, "loss": 99.0}\n{"step": 9, "lo')
    (tmp_path / "relative").rename(tmp_path / "moved")
    assert train("moved", train__checkpoint_every=3).status == "finished"
    assert metrics("moved") == metrics(unbroken)
    jax.tree.map(np.testing.assert_array_equal, gptjax.load("moved").params, gptjax.load(unbroken).params)


@pytest.mark.one_version
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_at_the_next_step(train, run_file, unbroken, tmp_path, number):
    def send(line):
        if line["step"] == 6:
            os.kill(os.getpid(), number)

    with pytest.raises(gptjax.Interrupted) as raised:
        gptjax.train(gptjax.load_config(run_file), tmp_path, on_log=send)
    assert (raised.value.result.step, raised.value.signal_number) == (6, number)
    assert os.listdir(tmp_path / "checkpoints") == ["6"]
    train(tmp_path)
    assert metrics(tmp_path) == metrics(unbroken)


def test_a_finished_run_says_so_and_shows_its_result(train, unbroken, capsys):
    before, result = snapshot(unbroken), train(unbroken)
    assert "already finished" in capsys.readouterr().err
    assert (result.step, result.val_loss) == (STEPS, metrics(unbroken)[-1]["val_loss"])
    assert snapshot(unbroken) == before


@pytest.mark.one_version
def test_more_steps_move_the_schedule_and_the_corpus_may_move(train, unbroken, tmp_path, capsys):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    train(workdir, train__steps=200, train__log_every=1000, data__source=write_corpus(tmp_path / "copy.txt"))
    notes = capsys.readouterr().err
    assert "the schedule moves" in notes
    assert metrics(workdir)[:STEPS] == metrics(unbroken)
    assert (metrics(workdir)[-1]["step"], metrics(workdir)[-1]["learning_rate"]) == (200, pytest.approx(3e-4))


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"model__d_model": 64}, "model.d_model is 32 there, 64 here"),
        ({"seed": 1}, "seed is 0 there, 1 here"),
        ({"train__steps": 10}, "train.steps is 20 there, 10 here"),
        ({"data__tokenizer": "byte"}, "data.tokenizer is 'char' there, 'byte' here"),
        ({"data__val_fraction": 0.2}, "data.val_fraction is 0.1 there, 0.2 here"),
        ({"data__source": "other.txt"}, "its data differs"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(train, unbroken, tmp_path, monkeypatch, overrides, difference):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "other.txt", seed=1)
    before = snapshot(unbroken)
    with pytest.raises(gptjax.Error, match=f"holds another run.*{difference}.*--workdir.*init_from"):
        train(unbroken, **overrides)
    assert snapshot(unbroken) == before


def test_a_folder_of_other_files_is_not_overwritten(train, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(gptjax.Error, match="is not a run"):
        train(tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "config.json": b"mine"}


def test_a_newer_format_is_refused(train, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    (workdir / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(gptjax.Error, match="Upgrade gptjax"):
        train(workdir)


@pytest.mark.one_version
def test_nan_stops_the_run_and_spares_its_checkpoints(train, tmp_path, monkeypatch):
    options = {"train__checkpoint_every": 1, "train__keep_checkpoints": 1}
    train(tmp_path, train__stop_after=3, **options)
    before = snapshot(tmp_path / "checkpoints")
    before_batch(monkeypatch, 1, poison)
    with pytest.raises(gptjax.Diverged, match="loss is nan at step 4"):
        train(tmp_path, **options)
    assert snapshot(tmp_path / "checkpoints") == before


def test_checkpoints_by_minutes_keep_the_latest_and_the_best(train, tmp_path, monkeypatch):
    scores = iter([3.0, 1.0, 2.0, 2.5, 2.5])
    monkeypatch.setattr(gptjax.Trainer, "evaluation_sums", lambda *_: np.array([next(scores), 1, 1]))
    train(tmp_path, train__stop_after=8, train__eval_every=2, train__checkpoint_minutes=1e-9)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["4", "7", "8"]
    best, fourth = (gptjax.load(tmp_path, checkpoint=which).params for which in ("best", 4))
    jax.tree.map(np.testing.assert_array_equal, best, fourth)


@pytest.mark.one_version
def test_many_epochs_and_a_shrunk_warmup_are_announced(train, tmp_path, capsys):
    train(tmp_path, train__steps=2000, optimizer__warmup_steps=5000, train__stop_after=1)
    notes = capsys.readouterr().err
    assert "repeats its data" in notes
    assert "so it takes 200" in notes
    assert metrics(tmp_path)[0]["learning_rate"] == pytest.approx(3e-3 / 200)


def test_profile_writes_a_trace(run_file, tmp_path):
    gptjax.train(gptjax.load_config(run_file, {"train.stop_after": 5}), tmp_path, profile=True)
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert b"train_step" in trace.read_bytes()


@pytest.mark.one_version
def test_steps_between_logs_are_the_same_steps(train, unbroken, tmp_path):
    train(tmp_path, train__log_every=7)
    assert metrics(tmp_path) == [line for line in metrics(unbroken) if line["step"] in (1, 7, 10, 14, 20)]


@pytest.mark.one_version
def test_a_signal_between_logs_saves_at_once(train, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(gptjax.Interrupted) as raised:
        before_batch(patch, 8, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        train(tmp_path, train__log_every=100)
    assert (raised.value.result.step, raised.value.result.loss) == (7, metrics(unbroken)[6]["loss"])
    train(tmp_path, train__log_every=100)
    assert metrics(tmp_path)[-1] == metrics(unbroken)[-1]


@pytest.mark.one_version
def test_a_nan_between_logs_is_named_by_its_step(train, tmp_path, monkeypatch):
    before_batch(monkeypatch, 7, poison)
    with pytest.raises(gptjax.Diverged, match="loss is nan at step 7"):
        train(tmp_path, train__log_every=100)

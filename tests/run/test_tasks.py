"""What hangs on the loop: a task of the test's own, and figures that the loop does not know."""

import json
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest
from runs import STEPS, metrics
from tensorboardX.proto.event_pb2 import Event

import gptjax
from gptjax.data import TrainLoader
from gptjax.run.log import Log
from gptjax.run.loop import take_steps
from gptjax.run.task import Task
from gptjax.storage.run.workdir import Workdir

pytestmark = pytest.mark.one_version


class EverySixth(Task):
    def due(self, number):
        return number % 6 == 0

    def after(self, step):
        if self.due(step.number):
            step.measured["state_at"] = int(step.state.step)


def test_a_new_task_runs_at_its_steps_and_leaves_the_losses_as_they_are(run_file, unbroken, tmp_path):
    config = gptjax.load_config(run_file, {"train.log_every": 10})
    corpus = gptjax.prepare(config)
    config.model.vocab_size = corpus.vocab_size
    trainer, steps = gptjax.Trainer(config), range(1, STEPS + 1)
    loader = TrainLoader(corpus, context_length=16, batch_size=8, seed=0)
    log = Log(trainer, Workdir(tmp_path), steps, lambda: None, None)
    take_steps(trainer, trainer.initial_state(), loader, steps, [EverySixth(), log])

    losses = {line["step"]: line["loss"] for line in metrics(unbroken)}
    expected = [(step, losses[step], None if step % 6 else step) for step in (1, 6, 10, 12, 18, 20)]
    assert [(line["step"], line["loss"], line.get("state_at")) for line in metrics(tmp_path)] == expected


def charted(workdir):
    """TensorBoard's values by step. A record is its length, a checksum, an event and another checksum."""
    (file,) = workdir.glob("tensorboard/events.*")
    content, start, values = file.read_bytes(), 0, {}
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 8], "little")
        event, start = Event.FromString(content[start + 12 : end]), end + 4
        for value in event.summary.value:
            values.setdefault(event.step, {})[value.tag] = value.simple_value
    return values


def test_figures_that_the_loop_does_not_know_are_logged_and_need_not_be_finite(
    run_file, unbroken, tmp_path, monkeypatch
):
    compiled, tracked, heard = gptjax.Trainer.step.func, {}, []

    def with_more_figures(trainer):
        take_step = compiled(trainer)

        def step(state, batch):
            state, figures = take_step(state, batch)
            return state, {"balance": 1 / (state.step - 7.0), "entropy": jnp.array([state.step, np.nan, 0.5])} | figures

        return step

    monkeypatch.setattr(gptjax.Trainer, "step", property(with_more_figures))
    service = types.SimpleNamespace(log=lambda line, step, commit: tracked.update({step: line}), finish=dict)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: service, Settings=dict))
    config = gptjax.load_config(run_file, {"train.wandb_project": "p"})
    assert gptjax.train(config, tmp_path, on_log=heard.append).status == "finished"

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert heard == lines
    assert all(list(line)[:4] == ["step", "loss", "learning_rate", "grad_norm"] for line in lines)
    assert [line["loss"] for line in lines] == [line["loss"] for line in metrics(unbroken)]
    assert [(line["balance"], line["entropy"]) for line in lines[6:8]] == [(None, [7, None, 0.5]), (1, [8, None, 0.5])]
    for charts in (charted(tmp_path), tracked):
        seventh, eighth = ({k: v for k, v in charts[n].items() if k.startswith(("balance", "entropy"))} for n in (7, 8))
        assert seventh == {"entropy/0": 7, "entropy/2": 0.5}
        assert eighth == {"balance": 1, "entropy/0": 8, "entropy/2": 0.5}
    (group,) = gptjax.report(tmp_path, samples=0).groups
    assert group["val_loss_mean"] == lines[-1]["val_loss"]


def test_a_validation_that_is_not_finite_ends_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(gptjax.Trainer, "evaluation_sums", lambda *_: np.array([np.inf, 1, 1]))
    with pytest.raises(gptjax.Diverged, match="val_loss is inf at step 10"):
        train(tmp_path)
    assert metrics(tmp_path)[-1]["step"] == 9

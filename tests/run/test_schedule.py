"""The learning rate after `train.steps` is raised. The expected rates are worked out by hand."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from runs import metrics

from gptjax.config import Config, OptimizerConfig, TrainConfig, resolve
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.run.schedule import Schedule, raises_of
from gptjax.storage.run.workdir import Workdir

pytestmark = pytest.mark.one_version

LINEAR = OptimizerConfig(learning_rate=1, warmup_steps=4, schedule="linear", final_fraction=0)
FIRST = {"step": 14, "from": 14, "to": 104}


def rates(schedule, *steps):
    return pytest.approx(np.asarray(schedule(np.array(steps))).tolist(), abs=1e-6)


def test_the_rate_warms_up_from_where_it_was_to_the_longer_schedule():
    found = rates(Schedule(LINEAR, 104, [FIRST]), 9, 14, 15, 16, 17, 18, 54, 104)
    assert found == [0.5, 0, 0.89 / 4, 0.88 * 2 / 4, 0.87 * 3 / 4, 0.86, 0.5, 0]


def test_a_second_raise_starts_from_the_middle_of_the_firsts_warmup():
    schedule = Schedule(LINEAR, 204, [FIRST, {"step": 16, "from": 104, "to": 204}])
    assert rates(schedule, 9, 15, 16, 18, 20) == [0.5, 0.89 / 4, 0.44, (0.44 + 0.93) / 2, 0.92]


def test_without_a_warmup_of_its_own_it_takes_a_hundred_steps_or_half_of_those_left():
    flat = replace(LINEAR, warmup_steps=0, schedule="wsd", decay_fraction=0.1)
    assert rates(Schedule(flat, 1000, [{"step": 10, "from": 10, "to": 1000}]), 11, 60, 110) == [0.01, 0.5, 1]
    assert rates(Schedule(flat, 30, [{"step": 10, "from": 10, "to": 30}]), 11, 15, 20, 30) == [0.1, 0.5, 1, 0]


def test_a_raise_that_leaves_no_gap_leaves_the_schedule_alone():
    assert rates(Schedule(LINEAR, 104, [{"step": 1, "from": 14, "to": 104}]), 2, 3, 4) == [0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("changes", "step", "short", "recorded"),
    [
        ({}, 4, False, False),
        ({}, 4, True, True),
        ({}, 5, False, True),
        ({"schedule": "constant"}, 14, False, False),
        ({"schedule": "wsd"}, 9, False, False),  # Its decay takes the last 4 of 14 steps.
        ({"schedule": "wsd"}, 11, False, True),
        ({"schedule": "constant", "warmup_steps": 20}, 14, False, True),  # The warmup had shrunk, to fit.
    ],
)
def test_a_raise_is_recorded_just_if_an_unbroken_run_would_differ(tmp_path, changes, step, short, recorded):
    config, workdir = Config(optimizer=replace(LINEAR, **changes), train=TrainConfig(steps=14)), Workdir(tmp_path)
    stray = {"raised": [{"step": 2, "from": 14, "to": 50}]}  # As a kill may leave it.
    workdir.write(resolve(config), ByteTokenizer(), stray)
    found = raises_of(replace(config, train=TrainConfig(steps=104)), workdir, step, short)
    assert found == [{"step": step, "from": 14, "to": 104}] * recorded


def test_a_raised_run_has_no_jump_and_resumes_inside_its_new_warmup(train, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    train(workdir, train__steps=40, train__stop_after=22)
    train(workdir, train__steps=40, train__stop_after=25)
    assert json.loads((workdir / "run.json").read_text())["raised"] == [{"step": 20, "from": 20, "to": 40}]
    cosine = 3e-4 + 2.7e-3 * (1 + np.cos(np.pi * (np.arange(20, 26) - 4) / 36)) / 2
    expected = 3e-4 + (cosine - 3e-4) * np.array([0, 0.25, 0.5, 0.75, 1, 1])
    np.testing.assert_allclose([line["learning_rate"] for line in metrics(workdir)[19:]], expected, rtol=1e-5)

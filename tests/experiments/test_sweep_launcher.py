"""experiments/launch/sweep.py, against stand-ins for Slurm and for tpu.py."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest

from gptjax.main import parse

LAUNCH = Path(__file__).parents[2] / "experiments/launch"
AWKWARD = '--config.train.sample_prompts=it\'s $(touch made) "b"; c'
FLAGS = ["--config=tiny", "--grid=seed=0,1,2,3", "--workdir=gs://bucket/sweep", AWKWARD]
STATUSES = ["finished", "failed", "diverged", "unfinished"]
# It takes Python's place: it lists the runs, and notes every other call.
PYTHON = f"""#!{sys.executable} -S
import json, sys
if "--dry_run" in sys.argv:
    for index, status in enumerate({STATUSES}):
        print(json.dumps(dict(index=index, status=status, workdir=str(index))))
else:
    print(json.dumps(sys.argv[1:]), file=open("calls", "a"))
"""
SBATCH = """#!/usr/bin/env bash
echo "$@" > sbatch.log; tasks=${1#--array=}; tasks=${tasks%\\%*}
while [[ $1 == -* ]]; do shift; done
for task in ${tasks//,/ }; do SLURM_JOB_ID=8$task SLURM_ARRAY_JOB_ID=8 SLURM_ARRAY_TASK_ID=$task "$@" || exit; done
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    for name, text in {"python": PYTHON, "sbatch": SBATCH, "srun": '#!/bin/sh\nexec "$@"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("PYTHON", raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    def start(*own):
        monkeypatch.setattr(sys, "argv", ["sweep.py", *own, "--", *FLAGS])
        assert runpy.run_path(str(LAUNCH / "sweep.py"))["main"]() == 0
        return sorted(map(json.loads, Path("calls").read_text().splitlines()))

    return start


def test_a_slurm_array_has_a_task_for_each_run_that_is_left(launch):
    calls = launch("slurm", "--partition=gpu", "--at_once=2")
    assert calls == [["-m", "gptjax.main", "sweep", *FLAGS, f"--index={index}"] for index in (1, 3)]
    assert {"--array=1,3%2", "--partition=gpu"} <= set(Path("sbatch.log").read_text().split())
    assert parse(calls[1][2:]).index == 3


def test_each_run_that_is_left_gets_a_tpu_vm(launch):
    assert launch("tpu", "--name=a", "--zone=z", "--at_once=1") == [
        [str(LAUNCH / "tpu.py"), f"--name=a-{index}", "--zone=z", "--", "sweep", *FLAGS, f"--index={index}"]
        for index in (1, 3)
    ]

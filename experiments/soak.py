"""Kills a run with SIGKILL at random moments, resumes it each time, and compares it with an unbroken run.

Checkpoints are written back to back, so that many kills land in a save. Some land in start-up or in a restore.
"""

import argparse
import json
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import jax
import numpy as np

import gptjax.main

STEPS_A_KILL = 10
SETTINGS = {
    **{"model.num_layers": 1, "model.d_model": 32, "model.context_length": 16, "model.dropout": 0.1},
    **{"data.tokenizer": "byte"},
    **{"train.log_every": 1, "train.eval_every": 7, "train.checkpoint_every": 4, "train.sample_tokens": 0},
    **{"train.eval_tokens": 256, "train.final_eval_tokens": 256},
}


# Each trainer is forked from a process that has done the imports, which would otherwise take most of the time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["gptjax.run.start", "orbax.checkpoint", "tensorboardX"])


def train(workdir, steps):
    flags = [f"--config.{key}={value}" for key, value in {**SETTINGS, "train.steps": steps}.items()]
    with workdir.with_suffix(".log").open("w") as notes, redirect_stdout(notes), redirect_stderr(notes):
        sys.exit(gptjax.main.main(["--config=tiny", f"--workdir={workdir}", *flags]))


def start(workdir, steps):
    process = PROCESSES.Process(target=train, args=(workdir, steps))
    process.start()
    return process


def finish(process, workdir, expected):
    process.join()
    notes = workdir.with_suffix(".log").read_text()
    if process.exitcode != expected or "damaged" in notes:
        sys.exit(f"The trainer ended with status {process.exitcode}:\n{notes}")


def logged(workdir):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [[line.get(key) for key in ("step", "loss", "learning_rate", "grad_norm", "val_loss")] for line in lines]


def soak(folder, kills, rng):
    unbroken, killed, steps = folder / "unbroken", folder / "killed", (kills + 10) * STEPS_A_KILL
    finish(start(unbroken, steps), unbroken, 0)
    killed.with_suffix(".log").touch()
    log, start_up, in_start_up, in_saves = killed / "metrics.jsonl", 3.0, 0, 0
    unfinished = set()
    for kill in range(1, kills + 1):
        began, process = time.monotonic(), start(killed, steps)
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0.3, 1) * start_up)
            in_start_up += 1
        else:
            # Beyond what earlier processes logged, so that this one is under way.
            goal = max(kill * STEPS_A_KILL + rng.randrange(-4, 4), lines_in(log) + 1)
            while lines_in(log) < goal and process.is_alive():
                time.sleep(0.01)
            start_up = min(time.monotonic() - began, 2 * start_up)
            time.sleep(rng.uniform(0, 0.1))
        process.kill()
        finish(process, killed, -signal.SIGKILL)
        unfinished, earlier = {path.stat().st_mtime_ns for path in killed.glob("checkpoints/*tmp*")}, unfinished
        in_saves += bool(unfinished - earlier)
        print(f"kill {kill}/{kills} after step {lines_in(log)}", file=sys.stderr)
    finish(start(killed, steps), killed, 0)

    np.testing.assert_equal(logged(killed), logged(unbroken))
    jax.tree.map(np.testing.assert_array_equal, gptjax.load(killed).params, gptjax.load(unbroken).params)
    print(
        f"{kills} kills ({in_start_up} aimed at start-up; {in_saves} left an unfinished save): "
        f"the final weights and all {len(logged(killed))} logged steps equal the unbroken run's."
    )


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), args.kills, random.Random(args.seed))

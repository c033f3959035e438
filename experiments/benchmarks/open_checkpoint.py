"""Times `gptjax.load` on a 125M checkpoint with checksums, and on the same weights as Orbax saves them without.

New processes take turns. Each loads once, imports included, and then a few times more, with everything in memory.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import gptjax
from gptjax.config import Config, build, resolve
from gptjax.data.tokenizers.kinds import CharTokenizer
from gptjax.model import build_model
from gptjax.storage.run.workdir import Workdir

VOCABULARY = 50257
LOAD = """
import sys, time
marks = [[0, time.time()]]
import gptjax
gptjax.configure()
for _ in range(8):
    gptjax.load(sys.argv[1])
    marks.append([time.process_time(), time.time()])
print(marks)
"""


def write_runs(checked, plain):
    config, workdir = (
        resolve(build(Config, gptjax.load_config("125m", {"model.vocab_size": VOCABULARY}))),
        Workdir(checked),
    )
    workdir.write(config, CharTokenizer("".join(chr(0x10000 + i) for i in range(VOCABULARY)), False), {})
    shutil.copytree(checked, plain, ignore=shutil.ignore_patterns("originals.json"))
    chance, specs = np.random.default_rng(0), build_model(config.model).specs()
    tree = {"params": jax.tree.map(lambda spec: jax.device_put(chance.random(spec.shape, np.float32)), specs)}
    workdir.checkpoints.save(1, tree, {}, keep=1, keep_best=False)
    workdir.checkpoints.wait()
    orbax = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
    orbax.save(plain / "checkpoints/1", tree, custom_metadata={"step": 1})


def seconds(run, checkout):
    """By the CPU's clock and the wall's, for the first load and for a later one."""
    env = os.environ | ({"PYTHONPATH": os.path.abspath(checkout)} if checkout else {})
    marks = subprocess.run([sys.executable, "-P", "-c", LOAD, run], env=env, check=True, stdout=subprocess.PIPE).stdout
    first, *later = np.diff(json.loads(marks), axis=0)
    return [*first, *np.median(later, axis=0)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against", help="a checkout of another version, which then loads the one without checksums")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checked, plain = Path(folder, "checked"), Path(folder, "plain")
        write_runs(checked, plain)
        turns = [[seconds(checked, None), seconds(plain, args.against)] for _ in range(args.rounds)]
    names = [f"{load} load, {clock} time" for load in ("First", "A later") for clock in ("CPU", "wall")]
    for name, ours, bare in zip(names, *np.median(turns, axis=0), strict=True):
        print(f"{name}: {ours:.2f} s with checksums, {bare:.2f} s without: {ours / bare - 1:+.0%}")

"""Puts runs through a seeded mix of faults, starts them again after each, and compares them with unbroken ones.

There is a run on a disk, one on an emulated bucket, and one on two hosts. soaking/faults.py has the faults. Each kind
comes once before any comes again. It needs Linux, and the `test` extra.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
from soaking.faults import FAULTS, KILLS, stop
from soaking.trial import Trial

import gptjax
from gptjax.system.files import as_path

ROOT = Path(__file__).resolve().parents[1]


def serve_bucket(folder):
    sys.path.append(str(ROOT / "tests"))
    from gcs_emulator import Emulator

    server = Emulator()
    server.buckets["soak"] = {}
    os.environ.update(server.environment(folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server, "soak"


def shuffled_rounds(kinds, rng):
    while True:
        yield from rng.sample(kinds, len(kinds))


def logged(trial):
    lines = map(json.loads, (as_path(trial.workdir) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in lines]


def compare(trial):
    """Returns the number of steps."""
    stop(trial)
    last = max(trial.checkpoints(), default=0) + 10
    unbroken = Trial(trial.folder, f"{trial.name}-unbroken", trial.hosts)
    unbroken.env = trial.env
    for run in (trial, unbroken):
        run.start(**{"train.stop_after": last, "train.checkpoint_every": 0})
        run.ended(0)
    np.testing.assert_equal([line["step"] for line in logged(trial)], list(range(1, last + 1)))
    np.testing.assert_equal(logged(trial), logged(unbroken))
    jax.tree.map(np.testing.assert_array_equal, *(gptjax.load(run.workdir).params for run in (trial, unbroken)))
    return last


def soak(folder, plan, rng):
    (folder / "text.txt").write_bytes(Path(argparse.__file__).read_bytes())
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    options = {"disk": {}, "bucket": {"bucket": serve_bucket(folder)}, "hosts": {"hosts": 2}}
    done, steps = itertools.count(1), 0
    for place, faults in FAULTS.items():
        if names := [name for where, name in plan if where == place]:
            trial = Trial(folder, place, **options[place])
            for name in names:
                print(f"{next(done)}/{len(plan)} {place}: {name}", end="", file=sys.stderr, flush=True)
                began, detail = time.monotonic(), faults[name](trial, rng)
                print(f"{f' ({detail})' if detail else ''}, {time.monotonic() - began:.0f} s", file=sys.stderr)
            steps += compare(trial)
    print(f"After {len(plan)} faults, the final weights and all {steps} logged steps equal the unbroken runs'.")


if __name__ == "__main__":
    kinds = [(place, name) for place, faults in FAULTS.items() for name in faults]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--only", nargs="+", metavar="PLACE:NAME", help=", ".join(map(":".join, kinds)))
    parser.add_argument("--kills", type=int, help="so many SIGKILLs on a disk, and no other fault")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chosen = [tuple(kind.split(":", 1)) for kind in args.only or ()] or kinds
    if unknown := set(chosen) - set(kinds):
        parser.error(f"there is no fault {':'.join(min(unknown))}.")
    if args.kills is not None:
        chosen, args.faults = [("disk", name) for name in KILLS], args.kills
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), list(itertools.islice(shuffled_rounds(chosen, rng), args.faults)), rng)

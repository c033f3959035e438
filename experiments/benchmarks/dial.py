"""Sets what `--minutes` chooses beside other sizes and rates with the same time, and beside `tiny`.

Each run is a whole process with cold caches, and all are scored on the same held-out text.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gptjax.config.recipe import WIDTHS

HELD_OUT = "--config.data.val_fraction=0.03", "--config.train.final_eval_tokens=10000000"


def train(free_cores, source, *flags):
    """The seconds, the bits a byte, and the config that the run stored."""
    cores = free_cores.get()
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, "-m", "gptjax.main"]
            command += [f"--config.data.source={source}", f"--workdir={folder}/run", *HELD_OUT, *flags]
            start = time.perf_counter()
            done = subprocess.run(command, env=os.environ | {"GPTJAX_CACHE": folder}, capture_output=True, text=True)
            seconds = time.perf_counter() - start
            if done.returncode:
                sys.exit(f"{' '.join(flags)} failed on {source}:\n{done.stderr}")
            last = json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])
            return seconds, last["val_bpb"], json.loads(Path(folder, "run/config.json").read_text())
    finally:
        free_cores.put(cores)


def rivals(minutes, config):
    at, rate = WIDTHS.index(config["model"]["d_model"]), config["optimizer"]["learning_rate"]
    widths = {f"width {w}": [minutes, f"--config.model.d_model={w}"] for w in WIDTHS[max(at - 1, 0) : at + 2]}
    del widths[f"width {WIDTHS[at]}"]
    same = minutes, f"--config.model.d_model={WIDTHS[at]}"
    rates = {f"rate x {f:g}": [*same, f"--config.optimizer.learning_rate={f * rate}"] for f in (0.5, 2)}
    return widths | rates | {"portable": [minutes, "--config=portable"], "tiny": ["--config=tiny"]}


def show(source, name, seconds, bits, config):
    model, train = config["model"], config["train"]
    print(
        f"{Path(source).name:22} {name:12} {bits:.4f} bits a byte  {seconds:4.0f} s  width {model['d_model']}, "
        f"vocabulary {model['vocab_size']}, {train['steps']} steps of {train['batch_size']} x "
        f"{model['context_length']} at {config['optimizer']['learning_rate']:.2g}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", help="each as for data.source")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--parallel", type=int, default=1, help="runs at a time, which share the cores out")
    parser.add_argument("--alone", action="store_true", help="only the dial's own run")
    args = parser.parse_args()
    free, cores, minutes = queue.Queue(), sorted(os.sched_getaffinity(0)), f"--minutes={args.minutes:g}"
    for number in range(args.parallel):
        free.put(cores[number :: args.parallel])

    def measure(source, name, flags):
        show(source, name, *(found := train(free, source, *flags)))
        return found

    with ThreadPoolExecutor(args.parallel) as pool:
        chosen = {source: pool.submit(measure, source, "the dial", [minutes]) for source in args.sources}
        others = {
            source: {
                name: pool.submit(measure, source, name, f) for name, f in rivals(minutes, own.result()[2]).items()
            }
            for source, own in chosen.items()
            if not args.alone
        }
    for source, runs in others.items():
        bits = chosen[source].result()[1]
        best = min(run.result()[1] for name, run in runs.items() if name.startswith(("width", "rate")))
        tiny = runs["tiny"].result()[1]
        print(f"{source}: {bits / best - 1:+.1%} beside the best rival, and {bits / tiny - 1:+.1%} beside tiny")

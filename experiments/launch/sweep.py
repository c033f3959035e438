"""Spreads the runs that a sweep has left over a Slurm array, or over one Cloud TPU VM each.

    python experiments/launch/sweep.py slurm --partition=gpu -- \\
        --config=gpt2 --grid=seed=0,1,2 --workdir=/shared/runs/seeds
    python experiments/launch/sweep.py tpu --name=seeds --zone=us-west4-a --accelerator=v5litepod-8 --spot -- \\
        --config=gpt2 --grid=seed=0,1,2 --workdir=gs://my-bucket/seeds

The flags before -- go to sbatch or to tpu.py, and those after it to `gptjax sweep`. The configs are checked and the
data is prepared here, once, before anything is queued or billed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def runs_left(flags):
    result = subprocess.run(
        [sys.executable, "-m", "gptjax.main", "sweep", *flags, "--dry_run", "--json"], stdout=subprocess.PIPE, text=True
    )
    if result.returncode:
        sys.exit(result.returncode)
    runs = [run for run in map(json.loads, result.stdout.splitlines()) if run["status"] not in ("finished", "diverged")]
    return sorted({run["workdir"]: run["index"] for run in reversed(runs)}.values())


def on_slurm(indices, args, own, flags):
    array = ",".join(map(str, indices)) + (f"%{args.at_once}" if args.at_once else "")
    command = ["sbatch", f"--array={array}", "--ntasks-per-node=1", "--gpus-per-node=1", *own]
    return subprocess.call([*command, HERE / "slurm.sh", "sweep", *flags], env={"PYTHON": sys.executable, **os.environ})


def on_tpus(indices, args, own, flags):
    launchers = []
    try:
        for index in indices:
            while sum(launcher.poll() is None for launcher in launchers) >= (args.at_once or 4):
                time.sleep(0.2)
            command = [sys.executable, HERE / "tpu.py", f"--name={args.name}-{index}", *own]
            launchers.append(subprocess.Popen([*command, "--", "sweep", *flags, f"--index={index}"]))
        return int(any([launcher.wait() for launcher in launchers]))
    except KeyboardInterrupt:
        for launcher in launchers:  # Each says how to delete its VM.
            launcher.wait()
        return 130


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("where", choices=("slurm", "tpu"))
    parser.add_argument("--name", help="for tpu: run I gets the VM NAME-I, which is deleted at its end")
    parser.add_argument("--at_once", type=int, help="the most runs at a time (default: 4 TPU VMs; on Slurm, all)")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    (args, own), flags = parser.parse_known_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if not flags or (args.at_once or 0) < 0:
        parser.error("give the flags of gptjax sweep after --, and an --at_once of 1 or more.")
    if args.where == "tpu" and not (args.name and "--workdir gs://" in " ".join(flags).replace("=", " ")):
        parser.error("TPU VMs need a --name before --, and a --workdir=gs://... after it.")
    if not (indices := runs_left(flags)):
        return 0
    try:
        return (on_slurm if args.where == "slurm" else on_tpus)(indices, args, own, flags)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is not on the PATH.")


if __name__ == "__main__":
    sys.exit(main())

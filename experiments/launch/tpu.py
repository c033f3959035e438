"""Trains on a Cloud TPU slice: creates it, installs this checkout on every worker, and deletes it at the end.

    python experiments/launch/tpu.py --name=run1 --zone=us-west4-a --accelerator=v5litepod-16 --spot -- \\
        --config=gpt2 --config.data.source=gs://my-bucket/fineweb --workdir=gs://my-bucket/run1

Make that data first, on a cheap machine: gptjax prepare --config=gpt2 --out=gs://my-bucket/fineweb
The trainers do not depend on this script or its SSH connections, and the same command attaches to them again.
A preempted slice is created anew, and the run resumes from its work directory. It needs only gcloud and git.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
GCLOUD_SECONDS = 600
RETRIES = 3  # Of a crashed trainer, or of a slice that fails to start. Preemptions are not counted.
OUTAGES = 20  # Restarts after status 75, with which a trainer says that the bucket, the network or a host failed it.
SOUND_SECONDS = 3600  # Trainers that ran for so long start both counts afresh.
# The lock is held for as long as worker.sh runs, which then leaves its exit status in a file.
ASK = 'echo "gptjax-state $(flock -n gptjax.lock sh -c "cat gptjax.status 2>/dev/null || echo idle" || echo running)"'


class OutOfReach(Exception):
    """The slice has not answered, or has not done as told, for --patience_minutes."""


class Slice:
    def __init__(self, args):
        self.args = args
        self.may_be_training = True  # An earlier call of this script may have started it.
        self.place = [f"--zone={args.zone}", "--quiet", *([f"--project={args.project}"] if args.project else [])]

    def gcloud(self, *words):
        """Its output, or None if it failed."""
        command = ["gcloud", "compute", "tpus", *words, *self.place]
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=GCLOUD_SECONDS
            )
        except subprocess.TimeoutExpired:
            say(f"gcloud {words[0]} {words[1]} gave no answer in {GCLOUD_SECONDS} seconds.")
            return None
        if result.returncode:
            say(f"gcloud {words[0]} {words[1]} failed: {result.stderr.strip()[-600:]}")
        return None if result.returncode else result.stdout

    def ssh(self, command):
        return self.gcloud("tpu-vm", "ssh", self.args.name, "--worker=all", f"--command={command}")

    def state(self):
        """ABSENT, a queued resource's state, or None if gcloud gave no answer."""
        if (listing := self.gcloud("queued-resources", "list", "--format=json")) is None:
            return None
        states = {entry["name"].rpartition("/")[2]: entry["state"]["state"] for entry in json.loads(listing)}
        return states.get(self.args.name, "ABSENT")

    def create(self):
        args, self.may_be_training = self.args, False
        flags = [f"--node-id={args.name}", f"--accelerator-type={args.accelerator}", *["--spot"] * args.spot]
        return self.gcloud("queued-resources", "create", args.name, f"--runtime-version={args.runtime}", *flags)

    def delete(self):
        return self.gcloud("queued-resources", "delete", self.args.name, "--force")

    def workers(self):
        """The set of the workers' states: idle, running, or an exit status. Empty if some could not be asked."""
        lines = (self.ssh(ASK) or "").splitlines()
        if states := {line.split()[-1] for line in lines if line.startswith("gptjax-state ")}:
            self.may_be_training = "running" in states
        return states

    def start(self, bundle):
        """Starts the trainer on each worker on which it is not running."""
        work = shlex.join(["bash", "gptjax/experiments/launch/worker.sh", *self.args.flags])
        script = f"rm -f gptjax.status; tar xzf {bundle.name} && {work}; echo $? > gptjax.status"
        detached = shlex.join(["setsid", "nohup", "flock", "-n", "gptjax.lock", "sh", "-c", script])
        if self.gcloud("tpu-vm", "scp", str(bundle), f"{self.args.name}:", "--worker=all") is not None:
            self.may_be_training = True
            return self.ssh(f"{detached} >> gptjax.log 2>&1 < /dev/null &")
        return None


def say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def pack(bundle):
    """The files that git does not ignore, so that a config you have not committed travels too."""
    names = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    with tarfile.open(bundle, "w:gz") as archive:
        for name in names.split("\0"):
            if (ROOT / name).is_file():
                archive.add(ROOT / name, f"gptjax/{name}")


def supervise(tpu, bundle):
    """Returns the run's exit status."""
    failures, outages, reported, stuck_since, started_at = 0, 0, None, None, time.monotonic()
    while failures <= RETRIES:
        asked_at, state = time.monotonic(), tpu.state()
        if state is None and reported is None:
            sys.exit("gcloud cannot list TPUs. Check the login, --project and --zone.")
        workers = tpu.workers() if state == "ACTIVE" else set()
        if state and (state, workers) != reported:
            reported = state, workers
            say(f"slice {state}" + (f", workers: {', '.join(sorted(workers))}" if workers else ""))
        if state == "ABSENT":
            failures += tpu.create() is None
        elif state in ("SUSPENDED", "FAILED"):
            failures = failures + 1 if state == "FAILED" else 0
            tpu.delete()
        elif workers == {"0"} or "2" in workers:  # 2 is a mistake or a divergence, which a restart would repeat.
            return 2 if "2" in workers else 0
        elif workers and ("idle" in workers or "running" not in workers):
            if "idle" not in workers and asked_at - started_at > SOUND_SECONDS:
                failures = outages = 0
            if "75" in workers and outages == OUTAGES:
                return 75
            if tpu.start(bundle) is not None:
                started_at, outages = time.monotonic(), outages + ("75" in workers)
                failures += not workers & {"idle", "75", "143"}  # One that SIGTERM ended was preempted, and has saved.
        # All is well while the trainers run, and while the slice waits its turn, however long that takes.
        if state not in (None, "ACTIVE", "SUSPENDED", "FAILED") or ("running" in workers and "idle" not in workers):
            stuck_since = None
        elif stuck_since is None:
            stuck_since = asked_at
        elif time.monotonic() - stuck_since > tpu.args.patience_minutes * 60:
            raise OutOfReach
        time.sleep(tpu.args.poll_seconds)
    return 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--name", required=True, help="of the slice, which is deleted at the end")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--accelerator", required=True, help="such as v4-32, v5litepod-16, v5p-8 or v6e-8")
    parser.add_argument("--project")
    parser.add_argument("--runtime", help="the TPU software version (default: the accelerator's usual one)")
    parser.add_argument("--spot", action="store_true", help="cheaper, and may be preempted")
    parser.add_argument("--poll_seconds", type=float, default=30)
    parser.add_argument(
        "--patience_minutes", type=float, default=30, help="give up when gcloud keeps failing for so long (default: 30)"
    )
    parser.add_argument("flags", nargs="+", help="after --, the flags of gptjax")
    args = parser.parse_args()
    args.accelerator = args.accelerator.replace("v5e-", "v5litepod-")
    args.runtime = args.runtime or RUNTIMES.get(args.accelerator.partition("-")[0])
    if not args.runtime:
        parser.error(f"the software version for {args.accelerator} is not known. Give --runtime.")
    if "--workdir gs://" not in " ".join(args.flags).replace("--workdir=", "--workdir "):
        parser.error("the slice's disks go with it. Give --workdir=gs://... among the flags after --.")

    tpu = Slice(args)
    by_hand = shlex.join(["gcloud", "compute", "tpus", "queued-resources", "delete", args.name, "--force", *tpu.place])
    billed = f"The slice {args.name} ({args.accelerator} in {args.zone}) is still billed."
    left_running = f"{billed} It may be training. Run this again to attach to it, or delete it:\n{by_hand}"
    with tempfile.TemporaryDirectory() as folder:
        pack(bundle := Path(folder, "gptjax.tar.gz"))
        try:
            status = supervise(tpu, bundle)
        except KeyboardInterrupt:
            sys.exit(left_running)
        except OutOfReach:
            say(f"Giving up: gcloud has not got through to the slice for {args.patience_minutes:g} minutes.")
            if tpu.may_be_training:  # The fault may be this machine's, and the run sound.
                sys.exit(left_running)
            status = 1
    if tpu.state() == "ACTIVE":
        print(tpu.ssh("tail -n 20 gptjax.log") or "", end="")
    for _ in range(RETRIES):
        if tpu.state() == "ABSENT" or tpu.delete() is not None:
            say(f"The run {'failed' if status else 'finished'}, and the slice is deleted.")
            return status
        time.sleep(args.poll_seconds)
    sys.exit(f"{billed} It could not be deleted. Run:\n{by_hand}")


if __name__ == "__main__":
    sys.exit(main())

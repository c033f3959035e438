"""A small run in processes of its own, which a soak can start, watch, hurt and start again."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.reduction
import os
import re
import signal
import socket
import sys
import time

import gptjax.main
from gptjax.run.outcome import ENDING_SIGNALS

SETTINGS = {
    **{"model.num_layers": 1, "model.d_model": 32, "model.context_length": 16, "model.dropout": 0.1},
    **{"data.tokenizer": "bpe", "data.vocab_size": 400, "data.val_fraction": 0.05},
    # The schedule spans more steps than any soak takes. Checkpoints come back to back, so that faults land in saves.
    **{"train.steps": 1_000_000, "optimizer.warmup_steps": 20, "train.checkpoint_every": 4},
    **{"train.log_every": 1, "train.eval_every": 7, "train.eval_tokens": 256, "train.sample_tokens": 0},
}
PATIENCE_SECONDS = 300  # Whatever takes longer has hung.

# Each command is forked from a process that has done the imports, which would otherwise take most of the time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["gptjax.run.start", "gptjax.inference", "orbax.checkpoint", "tensorboardX"])


def _command(arguments, log, output, env):
    descriptor = output.detach() if output else os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2), os.close(descriptor)
    for number in ENDING_SIGNALS:  # The soak itself may run under nohup.
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    os.environ.update(env)
    sys.dont_write_bytecode = True  # With a full disk it would be stored cut short.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # So that programs lie in the cache that faults reach.
    sys.argv[1:] = arguments
    try:
        gptjax.main.run()
    finally:
        atexit._run_exitfuncs()  # A forked process skips them, and with them the hosts' leave-taking.


def launch(arguments, log, env, output=None):
    """Runs `gptjax ARGUMENTS`. It prints to the descriptor `output`, or else to the file `log`."""
    log.write_text("")
    process = PROCESSES.Process(
        target=_command, args=(arguments, log, output and multiprocessing.reduction.DupFd(output), env), daemon=True
    )
    process.start()
    return process


class Trial:
    """The run `name` in `folder`, or in `bucket`, a pair of an emulator and a name."""

    def __init__(self, folder, name, hosts=1, bucket=None):
        self.folder, self.name, self.hosts, self.bucket = folder, name, hosts, bucket
        self.workdir = f"gs://{bucket[1]}/run" if bucket else folder / name
        self.cache = folder / f"{name}-cache"
        self.env = {"GPTJAX_CACHE": str(self.cache), "GPTJAX_LEASE_SECONDS": "3"}
        self.processes, self.start_up = [], 3.0

    def start(self, output=None, **settings):
        settings = SETTINGS | {"data.source": self.folder / "text.txt"} | settings
        flags = ["--config=tiny", f"--workdir={self.workdir}", *(f"--config.{k}={v}" for k, v in settings.items())]
        if self.hosts > 1:
            with socket.socket() as free:
                free.bind(("127.0.0.1", 0))
                flags += [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={self.hosts}"]
        self.processes = [
            launch([*flags, *[f"--process_id={host}"] * (self.hosts > 1)], self._log(host), self.env, output)
            for host in range(self.hosts)
        ]

    @property
    def alive(self):
        return bool(self.processes) and all(process.is_alive() for process in self.processes)

    def advance(self, may_end=False):
        """Starts the run if need be, and waits for two more checkpoints. Says whether it got there."""
        began, starts = time.monotonic(), not self.processes
        if starts:
            self.start()
        for _ in range(2):
            before = self.checkpoints()
            self.wait_until(functools.partial(lambda known: self.checkpoints() - known or not self.alive, before))
            if starts:
                self.start_up, starts = min(time.monotonic() - began, 2 * self.start_up), False
        self.require(self.alive or may_end, f"it ended with {[process.exitcode for process in self.processes]}")
        return self.alive

    def signal(self, number, host=0):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.processes[host].pid, number)

    def ended(self, *statuses):
        """Waits for every host to end with one of `statuses`, or with any if none is given."""
        self.wait_until(lambda: not any(process.is_alive() for process in self.processes))
        found = [process.exitcode for process in self.processes]
        self.require(not statuses or set(found) <= set(statuses), f"it ended with {found}, and not {statuses}")
        self.require("Traceback" not in self.output(), "it printed a traceback")
        self.processes = []
        return found[0]

    def checkpoints(self):
        """The steps that look whole."""
        if self.bucket:
            names = list(self.bucket[0].buckets[self.bucket[1]])
        else:
            names = [f"{path}/commit_success.txt" for path in self.workdir.glob("checkpoints/*")]
            names = list(filter(os.path.exists, names))
        found = (re.search(r"checkpoints/(\d+)/commit_success.txt$", name) for name in names)
        return {int(match[1]) for match in found if match}

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.require(time.monotonic() < deadline, "it hangs")
            time.sleep(0.01)

    def output(self):
        return "".join(self._log(host).read_text(errors="replace") for host in range(self.hosts))

    def require(self, condition, complaint):
        if not condition:
            for process in self.processes:
                process.kill()
            sys.exit(f"The run on {self.name} went wrong: {complaint}.\n{self.output()[-6000:]}")

    def _log(self, host):
        return self.folder / f"{self.name}-{host}.log"

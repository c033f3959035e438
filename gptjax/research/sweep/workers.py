"""Trains a sweep's runs: in this process, or in long-lived ones that each have a device."""

import collections
import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Self

from gptjax.config import Config, build, extensions, resolve
from gptjax.inference.measuring import measuring
from gptjax.research.sweep.slots import IN_WORKER, Slot
from gptjax.run.branch import open_origin
from gptjax.run.outcome import Diverged, Interrupted, handling_signals
from gptjax.run.preflight import require_layout
from gptjax.run.source import require_one_source
from gptjax.run.start import run
from gptjax.run.trunk import trunk_name
from gptjax.storage.run.claim import Taken
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts, runtime
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, Outage, require

Outcome = dict[str, Any]  # `status` and `message`.


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    config: dict[str, Any]
    corpus: str
    workdir: str


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names the run whose check has stopped the sweep."""
    try:
        yield
    except Error as error:
        kind = Outage if isinstance(error, Outage) else Error
        raise kind(f"{name} cannot start, so none has. {error}") from error


class Local:
    """One run after another, in this process."""

    def check(self, jobs: list[Job]) -> None:
        """Refuses a run that does not divide over these devices, or cannot fit in them."""
        hosts.connect()
        known = set()
        for job in jobs:
            config = resolve(build(Config, job.config))
            with blaming(job.name):
                require_one_source(config, job.workdir)
                require_layout(config, config.model.vocabulary)
                if trunk_name(config) and not (workdir := Workdir(job.workdir)).checkpoints.steps():
                    with console.muted():
                        open_origin(build(Config, job.config), workdir, None)
                if config.train.eval_tasks not in known:  # Looking them up takes many seconds.
                    known.add(config.train.eval_tasks)
                    measuring(config)

    def train(self, jobs: list[Job], ended: Callable[[Job, Outcome], None]) -> None:
        with runtime.storing_programs():  # Runs that differ only in seed or data then share them.
            for job in jobs:
                ended(job, _train(job))


def _train(job: Job) -> Outcome:
    console.note(f"\n{job.name}")
    try:
        with reaching(job.workdir):
            require_one_source(config := build(Config, job.config), job.workdir)
            status = run(config, Workdir(job.workdir), prepared=job.corpus, more=measuring(config)).status
        return {"status": "unfinished" if status == "paused" else status, "message": None}
    except Diverged:
        return {"status": "diverged", "message": None}
    except Outage as error:
        return {"status": "postponed", "message": str(error)}
    except Error as error:
        return {"status": "taken" if isinstance(error, Taken) else "failed", "message": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "message": f"{type(error).__name__}: {error}"}


class _Worker:
    """A process that answers one JSON line with another. If it dies, the next request starts a new one.

    A pool such as loky's won't do: it gives no way to signal a worker, and its workers outlive their parent.
    """

    def __init__(self, slot: Slot, quiet: bool) -> None:
        self._slot, self._quiet = slot, quiet
        self.process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        if self.process and self.process.poll() is None:
            return
        self.close()
        # All this comes before any library has started a thread. Ctrl-C is for the parent to pass on.
        program = [
            "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN)",
            f"os.sched_setaffinity(0, {self._slot.cores})" if self._slot.cores else "",
            f"sys.path[:] = {list(map(str, sys.path))!r}",
            f"from {__name__} import serve; serve({self._quiet})",
        ]
        self.process = subprocess.Popen(
            [sys.executable, "-c", "\n".join(program), *extensions.IMPORTED, *extensions.files()],
            env=os.environ | self._slot.env | {IN_WORKER: "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, verb: str, jobs: list[Job]) -> Outcome:
        assert self.process and self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([verb, [vars(job) for job in jobs]]), file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            return json.loads(line)
        if (status := self.process.wait()) == -signal.SIGTERM:
            return {"status": "interrupted", "message": None}
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return {"status": "postponed" if status == Outage.status else "failed", "message": f"Its process {how}{hint}."}

    def close(self) -> None:
        if self.process:
            with self.process, contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()  # type: ignore[union-attr]


class Processes:
    """A run at a time in each slot. This process never opens a device, and outlives a run that crashes."""

    def __init__(self, slots: list[Slot]) -> None:
        self._workers = [_Worker(slot, quiet=len(slots) > 1) for slot in slots]
        self._threads, self._lock, self._signal = ThreadPoolExecutor(len(slots)), threading.RLock(), 0

    def __enter__(self) -> Self:
        self._handlers = contextlib.ExitStack()
        self._handlers.enter_context(handling_signals(self._stop))
        for worker in self._workers:
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(self._signal or signal.SIGTERM)  # Only an error leaves one at work.
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        self._handlers.close()

    def _stop(self, number: int, _: object = None) -> None:
        """The workers save and stop; at a second Ctrl-C they are killed."""
        with self._lock:
            again, self._signal = self._signal == number == signal.SIGINT, number
            for process in filter(None, (worker.process for worker in self._workers)):
                process.kill() if again else process.terminate()

    def check(self, jobs: list[Job]) -> None:
        outcome = self._workers[0].ask("check", jobs)
        if self._signal or outcome["status"] == "interrupted":
            raise Stopped(self._signal or signal.SIGTERM)
        if outcome["status"] == "postponed":
            raise Outage(outcome["message"])
        require(outcome["status"] != "refused", outcome["message"])
        require(outcome["status"] != "failed", f"The sweep's first worker could not start. {outcome['message']}")

    def train(self, jobs: list[Job], ended: Callable[[Job, Outcome], None]) -> None:
        waiting = collections.deque(jobs)

        def work(worker: _Worker) -> None:
            while True:
                with self._lock:
                    if self._signal or not waiting:
                        return
                    job = waiting.popleft()
                    worker.start()
                    if len(self._workers) > 1:
                        console.note(f"{job.name} starts.")
                outcome = worker.ask("train", [job])
                with self._lock:
                    if outcome["status"] == "interrupted" and not self._signal:  # It came to the worker first.
                        self._stop(signal.SIGTERM)
                    if not (self._signal and outcome["status"] in ("failed", "interrupted")):
                        ended(job, outcome)

        for future in as_completed([self._threads.submit(work, worker) for worker in self._workers]):
            future.result()
        if self._signal:
            raise Stopped(self._signal)


class Stopped(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended a sweep, after its runs were saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("The sweep was stopped. The same call resumes it.")
        self.signal_number = signal_number


def serve(quiet: bool) -> None:
    """A worker's program. Its arguments are the extension files."""
    replies, requests = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inbox: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            inbox.put(line)
        # The parent is gone, and a run that went on would shut out the next sweep. The signal is held only for a save.
        while True:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)

    threading.Thread(target=listen, daemon=True).start()
    runtime.configure()
    if quiet:
        console.mute(warnings=False)
    while True:
        verb, values = json.loads(inbox.get())
        jobs, outcome = [Job(**job) for job in values], {"status": "checked", "message": None}
        try:
            for path in sys.argv[1:]:
                if path not in (*extensions.IMPORTED, *extensions.files()):
                    extensions.import_file(path)
            if verb == "check":
                Local().check(jobs)
            else:
                outcome = _train(jobs[0])
        except Outage as error:
            outcome = {"status": "postponed", "message": str(error)}
        except Error as error:
            outcome = {"status": "refused" if verb == "check" else "failed", "message": str(error)}
        except Interrupted:
            outcome = {"status": "interrupted", "message": None}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(outcome), file=replies, flush=True)

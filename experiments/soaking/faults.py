"""What a soak does to a run. Each fault checks the exit status that the manual gives for it."""

import contextlib
import os
import pty
import re
import resource
import shutil
import signal
import time
from functools import partial

from soaking.trial import launch

from gptjax.run.outcome import ENDING_SIGNALS


def under_way(trial, rng):
    trial.advance()
    time.sleep(rng.uniform(0, 0.3))


def stop(trial):
    if trial.processes:
        trial.advance()
        trial.signal(signal.SIGTERM)
        trial.ended(143)


def kill(trial, rng):
    under_way(trial, rng)
    trial.signal(signal.SIGKILL)
    trial.ended(-signal.SIGKILL)


def kill_at_start_up(trial, rng):
    stop(trial)
    trial.start()
    time.sleep(rng.uniform(0.1, 1) * trial.start_up)
    trial.signal(signal.SIGKILL)
    trial.ended(-signal.SIGKILL)


def send(number, trial, rng):
    under_way(trial, rng)
    trial.signal(number, rng.randrange(trial.hosts))
    trial.ended(128 + number)
    step = int(re.search(r"Interrupted at step ([\d,]+)", trial.output())[1].replace(",", ""))
    trial.require(step == max(trial.checkpoints()), f"step {step} is not saved")


def freeze(trial, rng):
    """And the signals that must do nothing."""
    under_way(trial, rng)
    for number in (signal.SIGSTOP, signal.SIGWINCH, signal.SIGPIPE, signal.SIGCONT):
        trial.signal(number)
        time.sleep(rng.uniform(0, 0.5))
    trial.advance()


def close_output(make, number, trial, rng):
    stop(trial)
    reader, writer = make()
    trial.start(writer)
    under_way(trial, rng)
    os.close(reader), os.close(writer)
    trial.advance(), trial.advance()
    trial.signal(number)
    trial.ended(128 + number)


def stop_reading(trial, _):
    stop(trial)
    reader, writer = os.pipe()
    trial.start(writer)
    trial.advance()
    filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)  # The trainer's end must stay blocking.
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(filler, b".")
    trial.advance(), trial.advance()
    for descriptor in (reader, writer, filler):
        os.close(descriptor)
    stop(trial)


def fill_disk(trial, rng):
    """By a limit on the size of files, which needs no privileges."""
    stop(trial)
    reader, writer = os.pipe()  # A log file would be full too.
    trial.start(writer)
    under_way(trial, rng)
    resource.prlimit(trial.processes[0].pid, resource.RLIMIT_FSIZE, (rng.choice([0, 300, 20_000]),) * 2)
    os.close(writer)
    trial.ended(2)
    with open(reader) as pipe:
        said = pipe.read()
    trial.require(said.count("Error: ") == 1 and "Traceback" not in said, f"it said:\n{said}")


def delete_cache(trial, rng):
    under_way(trial, rng)
    shutil.rmtree(trial.cache, ignore_errors=True)
    if not (trial.advance(may_end=True) and trial.advance(may_end=True)):
        trial.ended(75)
    stop(trial)


def flip(content, rng):
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)


def zero(content, rng):
    start = rng.randrange(len(content))
    content[start : start + 64] = bytes(len(content[start : start + 64]))


def cut(content, rng):
    del content[rng.choice([0, rng.randrange(len(content))]) :]


# By kind, where the files lie. The checkpoint is the newest.
STORED = {
    "a checkpoint's arrays": "{workdir}/checkpoints/{step}/**/d/*",
    "a checkpoint's other files": "{workdir}/checkpoints/{step}/*",
    "run.json": "{workdir}/run.json",
    "config.json": "{workdir}/config.json",
    "originals.json": "{workdir}/originals.json",
    "the run's tokenizer": "{workdir}/tokenizer/*",
    "metrics.jsonl": "{workdir}/metrics.jsonl",
    "TensorBoard's events": "{workdir}/tensorboard/*",
    "a token shard": "{cache}/**/*.tokens",
    "the data's other files": "{cache}/data/**/*[!s]",
    "a compiled program": "{cache}/compiled/*train_step*",
}


def damage(kind, trial, rng):
    """The same command must then go on by itself, at the latest after one exit with the status of an outage."""
    trial.advance()
    stop(trial)
    places = {"workdir": trial.workdir.name, "cache": trial.cache.name, "step": max(trial.checkpoints())}
    files = [path for path in trial.folder.glob(STORED[kind].format(**places)) if path.is_file()]
    path = rng.choice(sorted(path for path in files if path.stat().st_size))
    content = bytearray(path.read_bytes())
    (how := rng.choice([flip, flip, zero, cut]))(content, rng)
    path.write_bytes(content)
    if not trial.advance(may_end=True):
        trial.ended(75)
    return f"{how.__name__} {path.name}"


def read_during_pruning(trial, rng):
    trial.advance()
    log, export = trial.folder / "reader.log", trial.folder / "export"
    command = rng.choice([["sample", "--prompt=the", "--max_new_tokens=4"], ["export", f"--out={export}"]])
    reader = launch([*command, f"--model={trial.workdir}"], log, trial.env)
    trial.wait_until(lambda: not reader.is_alive())
    said = log.read_text()
    trial.require(reader.exitcode == 0 and "damaged" not in said, f"{command[0]} said:\n{said}")
    trial.require(not list(trial.folder.glob("*partial*")), "an export left a folder behind")
    shutil.rmtree(export, ignore_errors=True)
    return command[0]


@contextlib.contextmanager
def meddling(trial, meddle):
    server, name = trial.bucket
    server.meddlers[name] = meddle
    yield
    del server.meddlers[name]


def refuse_log(trial, _):
    trial.advance()
    with meddling(trial, lambda _, path: (403, "No.") if re.search("metrics|tensorboard", path) else None):
        trial.advance(), trial.advance()
        trial.signal(signal.SIGKILL)
        trial.ended(-signal.SIGKILL)


def stall_log(trial, _):
    trial.advance()
    over = []
    with meddling(trial, lambda _, path: trial.wait_until(lambda: over or "metrics" not in path)):
        trial.advance(), trial.advance()
        over.append(True)


def fail_bucket(trial, rng):
    under_way(trial, rng)
    with meddling(trial, lambda *_: (503, "Service Unavailable")):
        time.sleep(rng.uniform(1, 8))
    trial.advance()


def stall_bucket(trial, rng):
    under_way(trial, rng)
    until = time.monotonic() + rng.uniform(1, 8)
    with meddling(trial, lambda *_: time.sleep(max(0, until - time.monotonic()))):
        trial.wait_until(lambda: time.monotonic() > until)
    trial.advance()


def fail_restore(trial, _):
    trial.advance()
    stop(trial)
    refusals = iter([(503, "Service Unavailable")] * 6)
    with meddling(trial, lambda method, path: next(refusals, None) if method == "GET" and "/d/" in path else None):
        if not trial.advance(may_end=True):
            trial.ended(75)
    trial.require("damaged" not in trial.output(), "an outage was taken for damage")


def kill_host(trial, rng):
    under_way(trial, rng)
    trial.signal(signal.SIGKILL, host := rng.randrange(trial.hosts))
    trial.ended(-signal.SIGKILL, -signal.SIGABRT, 75)  # JAX aborts a host that has lost the first.
    return f"host {host}"


KILLS = {"SIGKILL": kill, "SIGKILL at start-up": kill_at_start_up}
# By where the run is, and by name.
FAULTS = {
    "disk": {
        **KILLS,
        **{number.name: partial(send, number) for number in ENDING_SIGNALS},
        "SIGSTOP": freeze,
        "a closed pipe": partial(close_output, os.pipe, signal.SIGINT),
        "a closed terminal": partial(close_output, pty.openpty, signal.SIGHUP),
        "an unread pipe": stop_reading,
        "a full disk": fill_disk,
        "a deleted cache": delete_cache,
        **{f"damage to {kind}": partial(damage, kind) for kind in STORED},
        "a reader": read_during_pruning,
    },
    "bucket": {
        "SIGKILL": kill,
        "the log refused": refuse_log,
        "the log stalled": stall_log,
        "an outage": fail_bucket,
        "a stall": stall_bucket,
        "503 in a restore": fail_restore,
    },
    "hosts": {"a host dies": kill_host, "SIGTERM to one": partial(send, signal.SIGTERM)},
}

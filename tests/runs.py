"""A run small enough to train in a moment, and ways to start it as users do."""

import json
import os
import random
import socket
import subprocess
import sys
import time

import pytest

import gptjax
from gptjax.system.files import as_path

STEPS = 20
CONFIG = """
import gptjax

def get_config():
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=32, num_heads=4, context_length=16, dropout=0.1)
    config.data.update(source={source!r}, tokenizer="char", val_fraction=0.1)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=4)
    config.train.update(steps={steps}, batch_size=8, log_every=1, eval_every=10, eval_tokens=256, sample_tokens=0)
    return config
"""


def write_corpus(path, seed=0):
    """Its 15 characters divide over no mesh axis."""
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "ran", "off\n", "is"]
    path.write_text(" ".join(random.Random(seed).choices(words, k=3000)))
    return path


@pytest.fixture(scope="session")
def run_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    (folder / "small.py").write_text(CONFIG.format(source=str(write_corpus(folder / "words.txt")), steps=STEPS))
    return str(folder / "small.py")


@pytest.fixture(scope="session")
def train(run_file):
    """`train(workdir, train__steps=5)`, with two underscores for a key's dot."""

    def start(workdir, **overrides):
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        return gptjax.train(gptjax.load_config(run_file, overrides), workdir)

    return start


@pytest.fixture(scope="session")
def unbroken(train, tmp_path_factory):
    """The work directory of the whole run on one device. Tests must leave it as it is."""
    workdir = tmp_path_factory.mktemp("unbroken")
    train(workdir)
    return workdir


def metrics(workdir):
    """The logged lines, without their timings."""
    lines = map(json.loads, (as_path(workdir) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "second" not in key and key != "mfu"} for line in lines]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def spawn(*arguments, devices=1, env=None, program=("-m", "gptjax.main"), **options):
    # This process's flags go along: the child must compile alike if its numbers are to match to the last bit.
    xla_flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={devices}".strip()
    env = os.environ | {"XLA_FLAGS": xla_flags} | (env or {})
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def spawn_hosts(*arguments, devices=2, each=({}, {})):
    """Two processes that train together over loopback. `each` holds each one's own options for `spawn`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
    return [spawn(*arguments, *flags, f"--process_id={i}", devices=devices, **each[i]) for i in range(2)]


def finish(*processes, status=0, timeout=300):
    """Waits for the processes, checks their exit status, and returns the first one's stdout and stderr."""
    try:
        outputs = [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs[0]


def wait_for_step(workdir, step, process):
    path = as_path(workdir) / "metrics.jsonl"
    while not path.exists() or path.read_text().count("\n") < step:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def charted(folder):
    """The points in a folder of TensorBoard's events, by step and tag."""
    from tensorboardX.proto.event_pb2 import Event

    points = {}
    for path in sorted(folder.iterdir()):
        content = path.read_bytes()
        while content:  # A record is its length in 8 bytes, a checksum in 4, the event, and another checksum.
            end = 12 + int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12:end]), content[end + 4 :]
            points.setdefault(event.step, {}).update({point.tag: point for point in event.summary.value})
    return points

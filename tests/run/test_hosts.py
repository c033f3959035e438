"""When the hosts of a run wait, and how they agree to save or stop. Nothing here is timed."""

import json
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from runs import finish, metrics, spawn_hosts

import gptjax

# Trains several runs, and notes after which steps this host waited with no later step queued: that is, for an
# array that did not yet exist when the last step was handed to the devices.
WATCHED = """
import json, os, signal, sys, time, types
import jax, numpy as np, gptjax
from jax._src.array import ArrayImpl
from gptjax.main import parse
import gptjax.run.start

args = parse(sys.argv[1:])
gptjax.connect(args.coordinator, args.num_processes, args.process_id)
seen = types.SimpleNamespace(step=0, older=[], waits=set(), late=0, event=None)
for name, module in list(sys.modules.items()):  # The run's clock all but stands still, until the test moves it.
    if name.startswith("gptjax.run.") and hasattr(module, "time"):
        module.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() / 1e6 + seen.late)

def watched(wait):
    def call(array, *rest):
        if seen.step and not any(array is older for older in seen.older):
            seen.waits.add(seen.step)
        return wait(array, *rest)
    return call

ArrayImpl._value = property(watched(ArrayImpl._value.fget))
for name in ("block_until_ready", "addressable_data"):
    setattr(ArrayImpl, name, watched(getattr(ArrayImpl, name)))
programs, compile_step = [], gptjax.Trainer.step.func

def step_of(trainer):
    programs[:] = programs or [compile_step(trainer)]
    def step(state, batch):
        seen.step, seen.older = seen.step + 1, jax.live_arrays()
        if seen.event == "nan" and seen.step == 7:
            batch = batch._replace(weights_BT=batch.weights_BT * np.nan)
        if args.process_id == 1:
            if seen.event == "signal" and seen.step == 7:
                os.kill(os.getpid(), signal.SIGTERM)
            seen.late += 10 * (seen.event == "slow") + 2 * (seen.event == "overdue" and seen.step == 7)
        return programs[0](state, batch)
    return step

gptjax.Trainer.step = property(step_of)
batches, windows = gptjax.data.TrainLoader.batches, gptjax.data.loader._Windows.batches

def failing(read, event, count):
    def generate(*arguments):
        for index, batch in enumerate(read(*arguments)):
            if (seen.event, args.process_id, index) == (event, 1, count):
                raise gptjax.Outage("Another host failed. Its output says why.")
            yield batch
    return generate

gptjax.data.TrainLoader.batches = failing(batches, "no data", 7)
gptjax.data.loader._Windows.batches = failing(windows, "no validation", 0)
report = {}
for event in ("quiet", "signal", "resumed", "overdue", "slow", "nan", "no data", "no validation", "validated"):
    vars(seen).update(step=0, waits=set(), event=event)
    settings = {"train.log_every": 15, "train.eval_every": 0, "train.checkpoint_minutes": 0.02 * (event == "overdue")}
    workdir = os.path.join(args.workdir, {"resumed": "signal", "validated": "no validation"}.get(event, event))
    try:
        ending = gptjax.train(gptjax.load_config(args.config, settings), workdir).status
    except (gptjax.Interrupted, gptjax.Diverged, gptjax.Outage) as error:
        ending = str(error)
    report[event] = {"waits": sorted(seen.waits), "steps": seen.step, "ending": ending}
with open(os.path.join(args.workdir, f"{args.process_id}.json"), "w") as file:
    json.dump(report, file)
"""


@pytest.fixture(scope="module")
def two_hosts(run_file, tmp_path_factory):
    """The folder of the runs, and what both hosts saw of each."""
    folder = tmp_path_factory.mktemp("hosts")
    each = [{"program": ("-c", WATCHED), "env": {"XLA_FLAGS": "--xla_backend_optimization_level=0"}}] * 2
    finish(*spawn_hosts(f"--config={run_file}", f"--workdir={folder}", devices=1, each=each))
    first, second = (json.loads((folder / f"{host}.json").read_text()) for host in range(2))
    assert first == second
    return folder, first


@pytest.mark.slow
def test_hosts_keep_a_step_queued_except_at_the_start_and_to_log_or_save(two_hosts):
    _, seen = two_hosts
    assert seen["quiet"] == {"waits": [1, 2, 3, 4, 15, 20], "steps": 20, "ending": "finished"}


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_a_step_later_and_the_run_resumes_exactly(two_hosts):
    folder, seen = two_hosts
    assert (seen["signal"]["steps"], seen["resumed"]["steps"]) == (8, 12)
    assert seen["signal"]["ending"].startswith("Saved step 8 ")
    assert metrics(folder / "signal") == metrics(folder / "quiet")


@pytest.mark.slow
def test_data_that_fails_on_one_host_saves_on_both(two_hosts):
    folder, seen = two_hosts
    assert (seen["no data"]["steps"], os.listdir(folder / "no data/checkpoints")) == (7, ["7"])
    assert (seen["no validation"]["steps"], seen["validated"]["steps"]) == (20, 0)
    assert seen["no data"]["ending"] == seen["no validation"]["ending"] != "finished"
    assert metrics(folder / "no validation") == metrics(folder / "quiet")


@pytest.mark.slow
def test_one_hosts_clock_saves_on_both(two_hosts):
    folder, _ = two_hosts
    assert sorted(map(int, os.listdir(folder / "overdue/checkpoints"))) == [8, 20]


@pytest.mark.slow
def test_steps_that_one_host_finds_slow_are_awaited_by_both(two_hosts):
    _, seen = two_hosts
    assert seen["slow"]["waits"] == list(range(1, 21))


@pytest.mark.slow
def test_both_hosts_name_the_step_that_diverged_and_save_nothing(two_hosts):
    folder, seen = two_hosts
    assert "loss is nan at step 7" in seen["nan"]["ending"]
    assert not list(folder.glob("nan/checkpoints/*"))


@pytest.mark.parametrize(
    ("platform", "processes", "asked", "cached"),
    [("gpu", 2, False, False), ("gpu", 2, True, True), ("gpu", 1, False, True), ("tpu", 2, False, True)],
)
def test_gpu_hosts_use_no_cache_unless_asked(tmp_path, monkeypatch, capsys, platform, processes, asked, cached):
    """The user has joined the hosts, and has compiled with a cache of their own."""
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    if not asked:
        monkeypatch.delenv("JAX_ENABLE_COMPILATION_CACHE")
    settings = {"compilation_cache_dir": str(tmp_path), "persistent_cache_min_compile_time_secs": 0}
    settings |= {"enable_compilation_cache": True}
    before, events = {name: getattr(jax.config, f"jax_{name}") for name in settings}, []

    def start_with(settings):
        for name, value in settings.items():
            jax.config.update(f"jax_{name}", value)
        compilation_cache.reset_cache()

    def listen(event, **_):
        events.append(event)

    start_with(settings)
    jax.monitoring.register_event_listener(listen)
    try:
        jax.jit(lambda x: x + 1)(1)
        with monkeypatch.context() as patch:
            patch.setattr(jax.distributed, "is_initialized", lambda: True)
            patch.setattr(jax, "default_backend", lambda: platform)
            patch.setattr(jax, "process_count", lambda: processes)
            gptjax.connect()
        jax.jit(lambda x: x + 1)(1)
    finally:
        jax.monitoring.unregister_event_listener(listen)
        start_with(before)
    assert ("/jax/compilation_cache/cache_hits" in events) == cached
    assert ("compilation cache is off" in capsys.readouterr().err) != cached

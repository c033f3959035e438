"""Every exit with sound weights saves first, and nothing that only watches a run can end it or hold it up."""

import io
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import types

import jax
import numpy as np
import pytest
from runs import STEPS, finish, metrics, snapshot, spawn

import gptjax
from gptjax.data import TrainLoader
from gptjax.main import main
from gptjax.run import metrics as metrics_log
from gptjax.run import saving, tracking
from gptjax.storage.run.checkpoints import Checkpoints
from gptjax.storage.run.claim import claim
from gptjax.storage.run.workdir import Workdir
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version


@pytest.fixture(autouse=True)
def one_program(monkeypatch, programs={}):  # noqa: B006
    """Every run here has the same step, and tracing it would take most of the time."""
    compile_step = gptjax.Trainer.step.func
    step = property(lambda trainer: programs.get("step") or programs.setdefault("step", compile_step(trainer)))
    monkeypatch.setattr(gptjax.Trainer, "step", step)
    monkeypatch.setattr(gptjax.Trainer, "compile_ahead", lambda _: None)


def at_step(number, act):
    return lambda line: line["step"] == number and act()


def fail(error):
    raise error


def saved(workdir):
    return Workdir(workdir).checkpoints.steps()


def assert_same_run(workdir, unbroken):
    assert metrics(workdir) == metrics(unbroken)
    jax.tree.map(np.testing.assert_array_equal, *(Workdir(run).read_params() for run in (workdir, unbroken)))


def test_each_signal_and_each_exception_of_the_users_saves_its_step(run_file, unbroken, tmp_path):
    config, step = gptjax.load_config(run_file), itertools.count(1)
    for name in ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU"):
        send = at_step(at := next(step), lambda name=name: signal.raise_signal(signal.Signals[name]))
        with pytest.raises(gptjax.Interrupted) as raised:
            gptjax.train(config, tmp_path, on_log=send)
        assert (raised.value.signal_number, saved(tmp_path)[-1]) == (signal.Signals[name], at)
    for error in (ZeroDivisionError(), SystemExit(3), KeyboardInterrupt()):
        with pytest.raises(type(error)) as raised:
            gptjax.train(config, tmp_path, on_log=at_step(at := next(step), lambda error=error: fail(error)))
        assert (raised.value, saved(tmp_path)[-1]) == (error, at)
        assert error.__notes__ == [f"Saved step {at} in {tmp_path}. The same command resumes."]
    gptjax.train(config, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_an_ignored_signal_stays_so_and_what_a_users_handler_raises_waits_for_the_save(run_file, tmp_path):
    sends = {2: signal.SIGHUP, 4: signal.SIGUSR2}
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN), signal.signal(signal.SIGUSR2, lambda *_: fail(TimeoutError))
    try:
        with pytest.raises(TimeoutError):
            send = lambda line: line["step"] in sends and signal.raise_signal(sends[line["step"]])  # noqa: E731
            gptjax.train(gptjax.load_config(run_file), tmp_path, on_log=send)
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before[0]), signal.signal(signal.SIGUSR2, before[1])
    assert saved(tmp_path) == [5]


def test_data_that_fails_between_logs_costs_no_step(train, unbroken, tmp_path, monkeypatch):
    batches = TrainLoader.batches

    def only_seven(*arguments):
        yield from itertools.islice(batches(*arguments), 7)
        raise gptjax.Outage("gone")

    with monkeypatch.context() as patch, pytest.raises(gptjax.Outage, match="gone"):
        patch.setattr(TrainLoader, "batches", only_seven)
        train(tmp_path, train__log_every=100)
    assert saved(tmp_path) == [7]
    assert train(tmp_path).loss == metrics(unbroken)[-1]["loss"]


def test_a_validation_that_fails_is_made_up_for_even_at_the_last_step(train, unbroken, tmp_path, monkeypatch):
    evaluate = gptjax.Trainer.evaluation_sums
    for step, works in ((10, 0), (20, 1)):
        calls = iter([evaluate] * works + [lambda *_: fail(OSError("no data"))])
        with monkeypatch.context() as patch, pytest.raises(OSError, match="no data"):
            patch.setattr(gptjax.Trainer, "evaluation_sums", lambda *arguments, calls=calls: next(calls)(*arguments))
            train(tmp_path)
        assert (saved(tmp_path)[-1], metrics(tmp_path)) == (step, metrics(unbroken)[: step - 1])
    result = train(tmp_path)
    assert (result.status, result.val_loss) == ("finished", metrics(unbroken)[-1]["val_loss"])
    assert Workdir(tmp_path).checkpoints.best() == Workdir(unbroken).checkpoints.best() == 20
    assert not list(tmp_path.rglob("*set-aside*"))
    assert_same_run(tmp_path, unbroken)


def test_a_last_checkpoint_that_does_not_read_back_is_not_called_saved(run_file, tmp_path, monkeypatch, capsys):
    prune = Checkpoints._prune

    def spoil(checkpoints, step, *rest):
        prune(checkpoints, step, *rest)
        largest = max((tmp_path / "checkpoints" / str(step)).rglob("d/*"), key=lambda path: path.stat().st_size)
        largest.write_bytes(bytes(largest.stat().st_size))

    monkeypatch.setattr(Checkpoints, "_prune", spoil)
    assert main([f"--config={run_file}", f"--workdir={tmp_path}", "--config.train.stop_after=3"]) == 2
    said = capsys.readouterr()
    assert ("does not read back" in said.err, "Saved" in said.err + said.out, saved(tmp_path)) == (True, False, [])


def test_a_run_whose_folder_is_moved_away_rebuilds_it_and_holds_it(run_file, unbroken, tmp_path, capsys):
    def meddle(line):
        if line["step"] == 12:
            (tmp_path / "run").rename(tmp_path / "moved")
        if line["step"] == 13:
            with pytest.raises(gptjax.Error, match="Another trainer"), claim(as_path(tmp_path / "run")):
                pass

    gptjax.train(gptjax.load_config(run_file), tmp_path / "run", on_log=meddle)
    assert capsys.readouterr().err.count("are written again") == 1
    assert_same_run(tmp_path / "run", unbroken)
    assert gptjax.load(tmp_path / "run").tokenizer.fingerprint == gptjax.load(unbroken).tokenizer.fingerprint


def test_a_run_saves_nothing_into_another_that_has_taken_its_place(run_file, unbroken, tmp_path):
    def replace():
        (tmp_path / "run").rename(tmp_path / "moved")
        shutil.copytree(unbroken, tmp_path / "run")

    before = snapshot(unbroken / "checkpoints").values()
    with pytest.raises(gptjax.Error, match="Another run has replaced"):
        gptjax.train(gptjax.load_config(run_file, {"seed": 1}), tmp_path / "run", on_log=at_step(10, replace))
    assert sorted(snapshot(tmp_path / "run/checkpoints").values()) == sorted(before)


def test_a_save_that_meets_an_outage_is_tried_until_it_passes_or_patience_ends(
    run_file, unbroken, tmp_path, monkeypatch, capsys
):
    save, down = Checkpoints.save, iter([True, True, False, *[True] * 9])
    monkeypatch.setattr(saving, "RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lambda *given: fail(gptjax.Outage("503.")) if next(down) else save(*given))
        flags = [f"--config={run_file}", f"--workdir={tmp_path}"]
        assert main([*flags, "--config.train.stop_after=3"]) == 0
        patch.setattr(saving, "PATIENCE_SECONDS", -1)
        assert main(flags) == 75
    assert (saved(tmp_path), capsys.readouterr().err.splitlines()[-1]) == ([3], "Error: 503.")


class Stuck(io.StringIO):
    """A pipe that nobody reads, from when `stuck` is set until `free` is."""

    stuck, free = False, None

    def write(self, text):
        assert not self.stuck or self.free.wait(60)
        return super().write(text)


def test_watchers_that_stall_or_fail_hold_nothing_up(run_file, unbroken, tmp_path, monkeypatch):
    stderr, free, tracked = Stuck(), threading.Event(), []
    stderr.free = free
    run = types.SimpleNamespace(log=lambda line, step, commit: free.wait(60) and tracked.append(step), finish=dict)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run, Settings=dict))
    monkeypatch.setattr(sys, "stderr", stderr)
    (tmp_path / "tensorboard").touch()

    def watch(line):
        assert not tracked
        stderr.stuck = True
        if line["step"] == STEPS:
            free.set()

    gptjax.train(gptjax.load_config(run_file, {"train.wandb_project": "p"}), tmp_path, on_log=watch)
    assert_same_run(tmp_path, unbroken)
    assert tracked == list(range(1, STEPS + 1))
    assert stderr.getvalue().count("goes on without TensorBoard") == 1
    assert "step 10/20" in stderr.getvalue()


def test_a_tracker_that_never_answers_is_left_behind(train, tmp_path, monkeypatch, capsys):
    never = threading.Event()
    monkeypatch.setitem(
        sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: never.wait() and None, Settings=dict)
    )
    monkeypatch.setattr(tracking, "FINISHING_SECONDS", 0)
    assert train(tmp_path, train__wandb_project="p", train__stop_after=2).step == 2
    assert "may lack the last lines" in capsys.readouterr().err
    never.set()


def test_no_line_is_lost_when_the_log_cannot_be_uploaded(train, unbroken, bucket, gcs_server, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(metrics_log, "write_atomic", lambda *_: fail(gptjax.Outage("503")))
        assert train(f"{bucket}/run").status == "finished"
    assert "lacks its last lines" in capsys.readouterr().err
    train(f"{bucket}/run")
    assert metrics(f"{bucket}/run") == metrics(unbroken)
    assert any("tensorboard/events" in name for name in gcs_server.buckets[bucket.removeprefix("gs://")])


def test_lines_are_set_aside_and_never_erased(train, unbroken, tmp_path, capsys):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    log, aside = workdir / "metrics.jsonl", workdir / "metrics-set-aside.jsonl"
    lines = log.read_bytes()
    log.write_bytes(changed := lines.replace(b'"step": 3, "loss": 2', b'"step": 3, "loss": 3')[:-30])
    train(workdir)
    assert log.read_bytes() == lines
    assert aside.read_bytes().splitlines() == [changed.splitlines()[2], changed.splitlines()[-1]]
    shutil.rmtree(workdir / "checkpoints")
    train(workdir, train__stop_after=2)
    assert aside.read_bytes().endswith(lines)
    assert metrics(workdir) == metrics(unbroken)[:2]
    assert f"(20) are now in {aside}" in capsys.readouterr().err


def test_a_batch_with_no_target_logs_no_loss(run_file, tmp_path, monkeypatch, capsys):
    put, count = gptjax.Trainer.put, itertools.count(1)

    def masking_the_second(trainer, batch, *size):
        return put(trainer, batch._replace(weights_BT=batch.weights_BT * (next(count) != 2)), *size)

    monkeypatch.setattr(gptjax.Trainer, "put", masking_the_second)
    assert main([f"--config={run_file}", f"--workdir={tmp_path}", "--config.train.stop_after=2"]) == 0
    assert [line["loss"] is None for line in metrics(tmp_path)] == [False, True]
    assert capsys.readouterr().out.startswith("Paused at step 2: validation loss 2.")


def closing(descriptor):
    again = "os.execv(sys.executable, [sys.executable, '-m', 'gptjax.main', *sys.argv[1:]])"
    return "-c", f"import os, sys; os.close({descriptor}); {again}"


@pytest.mark.slow
def test_closed_streams_and_a_damaged_program_cache(run_file, unbroken, tmp_path):
    flags, env = (f"--config={run_file}", f"--workdir={tmp_path / 'run'}"), {}
    env["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "compiled")
    _, stderr = finish(spawn(*flags, "--json", program=closing(1)), status=2)
    assert stderr.startswith("Error: --json prints on stdout, which is closed.")

    stdout, _ = finish(spawn(*flags, "--json", "--config.train.stop_after=5", env=env, program=closing(2)))
    assert json.loads(stdout)["step"] == 5
    (entry,) = tmp_path.glob("compiled/*train_step*")
    os.truncate(entry, 100)
    process = spawn(*flags, env=env)
    process.stdout.close(), process.stderr.close()
    assert process.wait() == 0
    assert entry.stat().st_size > 100
    assert_same_run(tmp_path / "run", unbroken)

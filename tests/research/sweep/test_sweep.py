import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from runs import finish, metrics, snapshot, spawn, write_corpus

import gptjax
from gptjax.cli.sweep import parse_grid
from gptjax.config import Config
from gptjax.main import main
from gptjax.research.sweep import workers
from gptjax.research.sweep.grid import expand
from gptjax.research.sweep.slots import Slot, find_slots
from gptjax.storage.run.claim import claim
from gptjax.system import runtime
from gptjax.system.files import as_path

SEEDS = {"seed": [0, 1]}


@pytest.fixture(scope="module")
def config(run_file):
    return gptjax.load_config(run_file)


@pytest.fixture(scope="module")
def swept(config, tmp_path_factory):
    """An unbroken sweep, which tests must leave as it is."""
    return gptjax.sweep(config, tmp_path_factory.mktemp("swept"), SEEDS)


@pytest.fixture
def copied(swept, tmp_path):
    return shutil.copytree(Path(swept[0].workdir).parent, tmp_path / "sweep")


def dry(config, folder, grid=None, runs=None):
    return gptjax.sweep(config, folder, grid, runs, dry_run=True)


def test_the_last_key_varies_fastest_and_values_take_their_keys_types():
    grid = parse_grid(["optimizer.clip_norm=none,1e-1", "seed=3, 4"])
    found = [list(overrides.values()) for overrides, _ in expand(Config(), grid, [{"train.steps": "1e3"}, {}])]
    points = [[None, 3], [None, 4], [0.1, 3], [0.1, 4]]
    assert found == [[1000, *point] for point in points] + points
    assert parse_grid(["data.weights=[1,2],[2,1]", 'data.source="a,b.txt","c"']) == {
        "data.weights": [[1, 2], [2, 1]],
        "data.source": ["a,b.txt", "c"],
    }
    assert parse_grid(["data.val_source=[1],[old] *.txt"]) == {"data.val_source": ["[1]", "[old] *.txt"]}


def test_a_swept_run_is_the_run_that_train_gives(swept, unbroken):
    assert metrics(swept[0].workdir) == metrics(unbroken) != metrics(swept[1].workdir)
    assert [(run.index, run.overrides, run.status, run.val_loss) for run in swept] == [
        (seed, {"seed": seed}, "finished", metrics(swept[seed].workdir)[-1]["val_loss"]) for seed in (0, 1)
    ]
    assert len({json.loads(Path(run.workdir, "run.json").read_text())["data"]["path"] for run in swept}) == 1


def test_run_again_it_touches_nothing_and_prints_the_same(run_file, swept, copied, capsys):
    before = snapshot(copied)
    assert main(["sweep", f"--config={run_file}", "--grid=seed=0,1", f"--workdir={copied}", "--json"]) == 0
    assert [json.loads(line)["val_loss"] for line in capsys.readouterr().out.splitlines()] == [
        run.val_loss for run in swept
    ]
    assert snapshot(copied) == before


def test_a_run_is_known_by_what_it_learns_from_not_by_its_place_in_the_grid(run_file, config, copied, tmp_path):
    def done(config, grid=SEEDS):
        return [run.status == "finished" for run in dry(config, copied, grid)]

    assert done(config, {"seed": [2, 1, 0]}) == [False, True, True]
    assert done(config, {"optimizer.learning_rate": ["0.003", 1e-2], **SEEDS}) == [True, True, False, False]
    assert done(config, {"train.remat": ["none", "full"]}) == [True, False]
    assert done(gptjax.load_config(run_file, {"train.log_every": 5})) == [True, True]
    assert done(gptjax.load_config(run_file, {"train.steps": 40})) == [False, False]
    moved = gptjax.load_config(run_file, {"data.source": write_corpus(tmp_path / "moved.txt")})
    assert done(moved) == [True, True]
    write_corpus(tmp_path / "moved.txt", seed=1)
    assert done(moved) == [False, False]


def test_overrides_that_come_to_the_same_run_share_it(config, tmp_path):
    first, second = dry(config, tmp_path, {"data.vocab_size": [100, 200]})  # A character tokenizer has no size.
    assert first.workdir == second.workdir


def test_a_name_cannot_leave_the_sweeps_folder(config, tmp_path):
    for run in dry(config, tmp_path, {"train.sample_prompts": [["../../x"], ["/" + "y" * 400]]}):
        assert Path(run.workdir).parent == tmp_path
        assert len(Path(run.workdir).name) < 120


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"model.num_heads": [4, 5]}, r"Run 1 \(model.num_heads=5\) cannot start.*does not divide"),
        ({"train.stpes": [1]}, "Did you mean train.steps"),
        ({"seed": [0, "one"]}, "Run 1.*whole number"),
        ({"seed": 3}, "should be a list"),
        ({"data.val_source": [None, "missing.txt"]}, "Run 1.*missing.txt"),
        ({"model.context_length": [16, 100_000]}, "Run 1.*at most 9939"),
        ({"mesh.fsdp": [1, 3]}, "Run 1.*would: 1x1x1"),
        ({"train.device_memory_gb": [1, 1e-6]}, "Run 1.*needs about"),
        ({"seed": range(10**12)}, "more than 10,000 runs"),
        ({"seed": range(200), "train.steps": range(1, 200)}, "more than 10,000 runs"),
        ({}, "Nothing is swept"),
    ],
)
def test_one_bad_run_is_refused_before_any_starts(config, tmp_path, grid, message):
    with pytest.raises(gptjax.Error, match=message):
        gptjax.sweep(config, tmp_path, grid)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=seed"], "lacks a value"),
        (["--grid=seed=1", "--grid=seed=2"], "twice"),
        (["--grid=seed=0,1", "--index=2"], "from 0 to 1"),
        (["--grid=seed=0,1", "--index=-1"], "from 0 to 1"),
        (["--grid=seed=0", "--parallel=0"], "1 or more"),
        (["--grid=seed=0", f"--parallel={10**12}"], "up to 1,024"),
        (["--grid=data.weights=" + "[" * 100_000], "should be JSON"),
    ],
)
def test_a_bad_flag(run_file, tmp_path, capsys, flags, message):
    assert main(["sweep", f"--config={run_file}", f"--workdir={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_config_file_lists_runs(run_file, tmp_path, capsys):
    listed = '\ndef get_sweep():\n    return [{"model.d_model": w, "model.num_heads": w // 8} for w in (16, 32)]\n'
    (tmp_path / "wide.py").write_text(Path(run_file).read_text() + listed)
    flags = f"--config={tmp_path / 'wide.py'}", f"--workdir={tmp_path / 'runs'}", "--grid=seed=0,1"
    assert main(["sweep", *flags, "--index=2", "--dry_run", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["index"], line["overrides"]) == (2, {"model.d_model": 32, "model.num_heads": 4, "seed": 0})


@pytest.mark.one_version
def test_the_rest_go_on_after_a_divergence_or_a_failure_and_only_the_failure_is_retried(
    config, swept, tmp_path, monkeypatch
):
    runs, real, started = [{"optimizer.learning_rate": 1e30}, {"seed": 1}], workers.run, []

    def flaky(config, *arguments, **options):
        started.append(config.seed)
        if started == [0, 1]:
            raise RuntimeError("the device fell off the bus")
        return real(config, *arguments, **options)

    monkeypatch.setattr(workers, "run", flaky)
    diverged, failed = gptjax.sweep(config, tmp_path, runs=runs)
    assert (diverged.status, diverged.val_loss, failed.status, failed.val_loss) == ("diverged", None, "failed", None)
    assert "at step 2" in diverged.message
    assert failed.message == "RuntimeError: the device fell off the bus"
    groups = gptjax.report(tmp_path).groups
    assert [(g["overrides"], g["failed"], g["diverged"]) for g in groups] == [
        ({"optimizer.learning_rate": 3e-3}, 1, 0),
        ({"optimizer.learning_rate": 1e30}, 0, 1),
    ]
    assert [run.val_loss for run in gptjax.sweep(config, tmp_path, runs=runs)] == [None, swept[1].val_loss]
    assert started == [0, 1, 1]


@pytest.mark.one_version
def test_a_run_that_another_sweep_is_training_is_left_to_it(config, tmp_path):
    (planned,) = dry(config, tmp_path, {"seed": [0]})
    with claim(as_path(planned.workdir)):
        assert gptjax.sweep(config, tmp_path, {"seed": [0]})[0].status == "unfinished"


@pytest.mark.one_version
def test_an_outage_is_tried_again_and_is_no_failure(run_file, swept, copied, monkeypatch, capsys):
    real, outages = workers.run, [gptjax.Outage("The bucket is down.")] * 5

    def flaky(*arguments, **options):
        if outages:
            raise outages.pop()
        return real(*arguments, **options)

    def sweep():
        status = main(["sweep", f"--config={run_file}", "--grid=seed=0", f"--workdir={copied}", "--json"])
        line = json.loads(capsys.readouterr().out)
        return status, line["status"], line["val_loss"], len(outages)

    (copied / Path(swept[0].workdir).name / "sweep.json").unlink()
    monkeypatch.setattr(workers, "run", flaky)
    monkeypatch.setattr(workers, "Processes", lambda _: contextlib.nullcontext(workers.Local()))
    monkeypatch.setattr("gptjax.research.sweep.grid.PAUSES", (0.001, 0.001))
    assert sweep() == (75, "unfinished", None, 2)
    assert sweep() == (0, "finished", swept[0].val_loss, 0)


@pytest.mark.one_version
def test_a_run_that_was_raised_by_hand_is_marked(config, train, swept, copied, capsys):
    longer = train(copied / Path(swept[0].workdir).name, train__steps=23)
    raised, ordinary = gptjax.sweep(config, copied, SEEDS)
    assert (raised.val_loss, raised.message) == (longer.val_loss, "Its train.steps was raised at step 20, to 23.")
    assert ordinary.message is None and "is no ordinary run" in capsys.readouterr().err


def wait_for_steps(folder, count, process):
    while sum(path.read_text().count("\n") for path in folder.glob("*/metrics.jsonl")) < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


@pytest.mark.slow
def test_killed_midway_and_run_again_it_ends_with_the_same_numbers(run_file, config, swept, tmp_path):
    flags = f"--config={run_file}", "--grid=seed=0,1,2", f"--workdir={tmp_path}", "--config.train.checkpoint_every=3"
    process = spawn("sweep", *flags)
    wait_for_steps(tmp_path, 20 + 8, process)
    process.kill()
    finish(process, status=-signal.SIGKILL)  # Its pipes close only if the worker has gone too.
    assert [run.status for run in dry(config, tmp_path, SEEDS)] == ["finished", "unfinished"]
    for run, whole in zip(gptjax.sweep(config, tmp_path, SEEDS), swept, strict=True):
        assert (metrics(run.workdir), run.val_loss) == (metrics(whole.workdir), whole.val_loss)
    assert json.loads(Path(run.workdir, "run.json").read_text())["starts"][1]["step"] > 0
    assert [group["runs"] for group in gptjax.report(tmp_path).groups] == [3]  # With the one that has not started.


def test_each_worker_gets_one_device(monkeypatch, tmp_path):
    def seen(name, parallel=True):
        return [slot.env[name] for slot in find_slots(parallel)]

    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runtime, "tpu_chips", lambda: 0)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert seen("CUDA_VISIBLE_DEVICES", 2) == ["GPU-a", "GPU-b"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert seen("CUDA_VISIBLE_DEVICES") == ["4", "6"]
    assert find_slots(1) == [Slot()]
    with pytest.raises(gptjax.Error, match="2 devices"):
        find_slots(3)
    monkeypatch.setattr(runtime, "tpu_chips", lambda: 4)
    assert seen("TPU_VISIBLE_CHIPS") == ["0", "1", "2", "3"]
    assert len(set(seen("TPU_PROCESS_PORT"))) == 4


EXTENSION = """
import os, signal
import gptjax

@gptjax.register("objective", "fragile", crash=False)
class Fragile(gptjax.Objective):
    def examples(self, batch, keys):
        with open(os.environ["PIDS"], "a") as file:
            print(os.getpid(), file=file)
        if self.config.train.crash:
            os.kill(os.getpid(), signal.SIGKILL)
        return batch
"""
PARENT = """
import sys, jax._src.xla_bridge, gptjax.main
status = gptjax.main.main(sys.argv[1:])
sys.exit(99 if jax._src.xla_bridge.backends_are_initialized() else status)
"""


@pytest.mark.slow
def test_parallel_workers_get_the_extensions_are_reused_and_may_crash(run_file, swept, tmp_path):
    (tmp_path / "fragile.py").write_text(EXTENSION)
    listed = '\ndef get_sweep():\n    return [{"train.crash": True}] + [{"seed": seed} for seed in range(3)]\n'
    (tmp_path / "config.py").write_text(Path(run_file).read_text() + listed)
    flags = "--config=config.py", "--import=fragile.py", "--config.train.objective=fragile", "--workdir=runs"
    process = spawn(
        "sweep", *flags, "--parallel=2", "--json", program=("-c", PARENT), cwd=tmp_path, env={"PIDS": "pids"}
    )
    crashed, *others = map(json.loads, finish(process, status=1)[0].splitlines())
    assert (crashed["status"], crashed["val_loss"]) == ("failed", None)
    assert "SIGKILL" in crashed["message"]
    assert [run["status"] for run in others] == ["finished"] * 3
    assert [run["val_loss"] for run in others[:2]] == pytest.approx([run.val_loss for run in swept], rel=1e-5)
    pids = set((tmp_path / "pids").read_text().split())
    assert 2 <= len(pids) <= 3  # Of four runs.
    assert str(process.pid) not in pids
    # This process has not imported the extension.
    assert "fragile.py" in Path(gptjax.report(tmp_path / "runs").page).read_text()


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_starts_no_other(run_file, tmp_path):
    flags = f"--config={run_file}", "--grid=seed=0,1", f"--workdir={tmp_path}", "--config.train.checkpoint_every=1"
    process = spawn("sweep", *flags, start_new_session=True)
    wait_for_steps(tmp_path, 3, process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in finish(process, status=130)[1]
    (log,) = tmp_path.glob("*/metrics.jsonl")
    assert (log.parent / "checkpoints" / str(metrics(log.parent)[-1]["step"])).exists()


@pytest.mark.slow
def test_on_a_bucket_the_runs_share_its_data_and_need_no_source(run_file, swept, bucket, tmp_path):
    config = gptjax.load_config(run_file, {"data.source": write_corpus(tmp_path / "words.txt")})
    dry(config, f"{bucket}/sweep", SEEDS)
    (tmp_path / "words.txt").unlink()
    (run,) = gptjax.sweep(config, f"{bucket}/sweep", SEEDS, index=1)
    assert (run.index, run.val_loss) == (1, swept[1].val_loss)
    assert not (as_path(run.workdir) / "data").exists()
    assert [run.status for run in dry(config, f"{bucket}/sweep", SEEDS)] == ["unfinished", "finished"]
    assert gptjax.report(f"{bucket}/sweep").groups[0]["val_loss_mean"] == run.val_loss

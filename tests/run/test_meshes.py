"""The same run on any mesh, on two processes, and through any change of those at a resume."""

import json
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from runs import finish, metrics, spawn, spawn_hosts, wait_for_step

import gptjax
from gptjax.run.charts import flattened
from gptjax.system.files import as_path

slow = pytest.mark.slow
CUBE = "--config.mesh.fsdp=2", "--config.mesh.tensor=2"


def assert_same_run(workdir, expected):
    for found, line in zip(metrics(workdir), metrics(expected), strict=True):
        assert found == pytest.approx(line, abs=1e-4)


@pytest.fixture(scope="module")
def flags(run_file):
    return lambda workdir, *more: (f"--config={run_file}", f"--workdir={workdir}", *more)


@pytest.fixture(scope="module")
def saved_on_eight(flags, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("eight")
    finish(spawn(*flags(workdir, *CUBE, "--config.train.stop_after=9"), devices=8))
    return workdir


def test_saved_on_eight_devices_it_opens_and_resumes_on_one(saved_on_eight, train, unbroken, tmp_path):
    workdir = shutil.copytree(saved_on_eight, tmp_path / "run")
    assert json.loads((workdir / "run.json").read_text())["starts"][0]["mesh"] == {"data": 2, "fsdp": 2, "tensor": 2}
    assert gptjax.load(workdir).params["token_embedding"].shape == (15, 32)  # 15 divides over no axis.
    train(workdir, train__microbatch_size=2)
    assert_same_run(workdir, unbroken)


@slow
@pytest.mark.parametrize(
    "mesh", [("--config.mesh.data=8",), ("--config.mesh.fsdp=8", "--config.train.remat=matmuls")], ids=["data", "fsdp"]
)
def test_eight_devices_agree_with_one(flags, unbroken, tmp_path, mesh):
    finish(spawn(*flags(tmp_path, *mesh), devices=8))
    assert_same_run(tmp_path, unbroken)


@slow
def test_muon_the_convolution_and_ngrams_agree_with_one_device_when_split(flags, train, tmp_path):
    settings = {"optimizer.name": "muon", "model.convolution": 4, "model.ngram_length": 3, "model.ngram_rows": 64}
    train(tmp_path / "one", **settings)
    more = [f"--config.{key}={value}" for key, value in settings.items()]
    finish(spawn(*flags(tmp_path / "eight", *CUBE, *more), devices=8))
    assert_same_run(tmp_path / "eight", tmp_path / "one")


@slow
def test_two_hosts_measure_the_layers_and_skip_the_steps_that_one_device_does(flags, train, tmp_path):
    settings = {"diagnostics_every": 4, "skip_spikes": 0.01, "microbatch_size": 1}
    train(tmp_path / "one", **{f"train__{key}": value for key, value in settings.items()})
    more = [f"--config.train.{key}={value}" for key, value in settings.items()]
    finish(*spawn_hosts(*flags(tmp_path / "four", "--config.mesh.fsdp=2", *more)))
    found, expected = ([flattened(line) for line in metrics(tmp_path / name)] for name in ("four", "one"))
    assert found == [pytest.approx(line, rel=1e-3) for line in expected]
    assert any("skipped" in line for line in found) and "layers/attention_logit_max/1" in found[3]


@slow
def test_on_an_unchanged_mesh_a_resume_is_identical(flags, saved_on_eight, unbroken, tmp_path):
    resumed, whole = shutil.copytree(saved_on_eight, tmp_path / "resumed"), tmp_path / "whole"
    for workdir in (resumed, whole):
        finish(spawn(*flags(workdir, *CUBE), devices=8))
    assert_same_run(whole, unbroken)
    assert metrics(resumed) == metrics(whole)
    jax.tree.map(np.testing.assert_array_equal, gptjax.load(resumed).params, gptjax.load(whole).params)


@slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_saved_on_eight_devices_it_resumes_on_four(flags, saved_on_eight, unbroken, tmp_path, hosts):
    workdir = shutil.copytree(saved_on_eight, tmp_path / "run")
    arguments = flags(workdir, "--config.mesh.fsdp=2", "--config.train.microbatch_size=1")
    finish(*(spawn_hosts(*arguments) if hosts == 2 else [spawn(*arguments, devices=4)]))
    assert_same_run(workdir, unbroken)


@slow
def test_two_hosts_with_no_disk_in_common_resume_from_the_bucket_alone(run_file, unbroken, bucket, tmp_path):
    def on_new_disks(*more, text):
        disks = [tmp_path / f"disk{i}" for i in range(2)]
        for disk in disks:
            disk.mkdir()
        each = [{"cwd": disk, "env": {"GPTJAX_CACHE": str(disk / "cache"), "TMPDIR": str(disk)}} for disk in disks]
        if text:
            shutil.copy(gptjax.load_config(run_file).data.source, disks[0] / "words.txt")
        arguments = f"--config={run_file}", f"--workdir={bucket}/run", "--config.data.source=words.txt", *more
        _, notes = finish(*spawn_hosts(*arguments, each=each))
        for disk in disks:
            shutil.rmtree(disk)
        return notes

    assert "Prepared" in on_new_disks("--config.train.stop_after=9", text=True)
    notes = on_new_disks("--config.mesh.tensor=2", text=False)
    assert "Resuming from step 9" in notes
    assert "Prepared" not in notes
    assert_same_run(f"{bucket}/run", unbroken)
    assert any((as_path(bucket) / "run/tensorboard").iterdir())


@slow
def test_hosts_that_do_not_share_the_work_directory_are_refused(run_file, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    each = [{"cwd": tmp_path / name} for name in "ab"]
    _, notes = finish(*spawn_hosts(f"--config={run_file}", "--workdir=run", devices=1, each=each), status=2)
    assert "Process 1 cannot see" in notes


@slow
def test_a_signal_to_one_host_saves_on_all_and_a_dead_host_hangs_none(flags, tmp_path):
    arguments = flags(tmp_path, "--config.train.steps=1000000", "--config.train.eval_every=0", "--json")
    first, second = spawn_hosts(*arguments, devices=1)
    wait_for_step(tmp_path, 3, first)
    second.send_signal(signal.SIGTERM)
    result = json.loads(finish(first, second, status=128 + signal.SIGTERM)[0])
    assert (result["status"], result["step"]) == ("interrupted", metrics(tmp_path)[-1]["step"])
    checkpoint = tmp_path / f"checkpoints/{result['step']}/commit_success.txt"
    assert checkpoint.exists()

    first, second = spawn_hosts(*arguments, devices=1)
    wait_for_step(tmp_path, result["step"] + 3, first)
    second.kill()
    try:
        assert f"Resuming from step {result['step']:,}" in first.communicate(timeout=200)[1]
    finally:
        first.kill()
        second.communicate()
    assert first.returncode != 0
    assert checkpoint.exists()


@slow
def test_hosts_wait_for_long_work_on_the_first_and_share_its_error():
    """The work ends only once the hosts have met several times, so no one meeting has to outlast it."""
    program = """
import sys, time, gptjax
from gptjax.system import hosts
from gptjax.main import parse
args = parse(sys.argv[1:])
gptjax.connect(args.coordinator, args.num_processes, args.process_id)
meetings, highest = [], hosts.highest
hosts.highest = lambda *values: (meetings.append(1), highest(*values))[1]
def slowly():
    while len(meetings) < 5:
        time.sleep(0.01)
    return {"path": "é" * 300}
assert hosts.on_first(slowly) == {"path": "é" * 300}
try:
    hosts.on_first(lambda: gptjax.load_config("no such config"))
except gptjax.Error as error:
    sys.exit(7 if "no such config" in str(error) else 1)
"""
    finish(*spawn_hosts("--config=unused", devices=1, each=[{"program": ("-c", program)}] * 2), status=7)


@slow
def test_state_is_created_and_restored_in_shards(run_file, saved_on_eight):
    program = f"""
import jax, gptjax
from gptjax.storage.run.workdir import Workdir
jax.config.update("jax_num_cpu_devices", 8)
trainer = gptjax.Trainer(gptjax.load_config({run_file!r}, {{"mesh.fsdp": 4, "mesh.tensor": 2, "model.vocab_size": 15}}))
restored = Workdir({str(saved_on_eight)!r}).checkpoints.restore(9, trainer.abstract_state)
for state in (trainer.initial_state(), restored):
    adam = state.optimizer["adam"]
    for tree in (state.params, adam.mu, adam.nu):
        print(tree["blocks"]["mlp"]["up"]["kernel"].addressable_shards[0].data.shape)
"""
    shapes = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shapes.splitlines() == [str((2, 32 // 4, 128 // 2))] * 6


@slow
def test_check_passes_on_two_hosts(tmp_path):
    lines = finish(*spawn_hosts("check", f"--workdir={tmp_path}", "--json"), timeout=600)[0].splitlines()
    checks = {check["name"]: check for check in map(json.loads, lines)}
    assert "1x2x2" in checks["sharded step"]["detail"]
    assert "--config.train.microbatch_size=" in checks["speed"]["detail"]
    assert not list(tmp_path.iterdir())

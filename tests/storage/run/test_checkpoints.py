"""Checkpoints under kills, damage and full disks, and the claim that keeps a second trainer out."""

import os
import shutil
import subprocess
import sys

import pytest
from damage import largest_file
from runs import finish, metrics, snapshot, spawn

import gptjax
from gptjax.storage.run.claim import Lease, claim
from gptjax.system.files import as_path


@pytest.fixture(scope="module")
def paused_once(train, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("paused")
    train(workdir, train__stop_after=8, train__checkpoint_every=4)
    return workdir


@pytest.fixture
def paused(paused_once, tmp_path):
    """A run with checkpoints at steps 4 and 8."""
    return shutil.copytree(paused_once, tmp_path / "run")


def truncate(checkpoint):
    os.truncate(largest_file(checkpoint), largest_file(checkpoint).stat().st_size // 2)


DAMAGE = {
    "a truncated file": truncate,
    "a missing file": lambda checkpoint: largest_file(checkpoint).unlink(),
    "empty notes": lambda checkpoint: (checkpoint / "_CHECKPOINT_METADATA").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_falls_back_to_the_checkpoint_before(train, unbroken, paused, capsys, damage):
    DAMAGE[damage](paused / "checkpoints/8")
    train(paused, train__checkpoint_every=4)
    assert "checkpoint 8 is damaged" in capsys.readouterr().err
    assert metrics(paused) == metrics(unbroken)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_restarted(train, paused):
    for step in ("4", "8"):
        truncate(paused / "checkpoints" / step)
    before = snapshot(paused)
    with pytest.raises(gptjax.Error, match=r"No checkpoint in .* opens"):
        train(paused)
    assert snapshot(paused) == before


def test_what_a_killed_save_leaves_is_ignored(train, unbroken, paused, capsys):
    for name in ("12.orbax-checkpoint-tmp", "12"):  # A disk's form and a bucket's.
        shutil.copytree(paused / "checkpoints/4", paused / "checkpoints" / name)
        (paused / "checkpoints" / name / "commit_success.txt").unlink()
    train(paused, train__checkpoint_every=4)
    assert "Resuming from step 8" in capsys.readouterr().err
    assert metrics(paused) == metrics(unbroken)
    assert sorted(os.listdir(paused / "checkpoints")) == ["16", "20"]


def test_a_full_disk_is_a_clear_error_with_older_checkpoints_intact(run_file, train, unbroken, paused):
    limited = (
        "import resource, gptjax.main; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); gptjax.main.run()"
    )
    before = snapshot(paused / "checkpoints")
    flags = f"--config={run_file}", f"--workdir={paused}", "--config.train.keep_checkpoints=1"
    read_only_cache = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "inf"}
    _, stderr = finish(spawn(*flags, program=("-B", "-c", limited), env=read_only_cache), status=2)
    assert "Cannot save a checkpoint" in stderr
    assert "Traceback" not in stderr, stderr
    assert before.items() <= snapshot(paused / "checkpoints").items()
    train(paused)
    assert metrics(paused) == metrics(unbroken)


def test_a_local_run_copied_to_a_bucket_resumes_there_and_loses_no_line(train, unbroken, paused, bucket, capsys):
    for path, content in snapshot(paused).items():
        (as_path(bucket) / "run" / path.relative_to(paused).as_posix()).write_bytes(content)
    train(f"{bucket}/run", train__stop_after=13, train__keep_checkpoints=9)
    assert "Resuming from step 8" in capsys.readouterr().err
    assert (as_path(bucket) / "run/checkpoints/4/commit_success.txt").exists()
    train(f"{bucket}/run")
    assert metrics(f"{bucket}/run") == metrics(unbroken)
    remote, local = (gptjax.load(run).generate("the", 20, temperature=0) for run in (f"{bucket}/run", unbroken))
    assert remote == local


def test_a_live_trainer_is_respected_and_a_dead_ones_claim_lapses_at_once(train, paused):
    hold = (
        "import sys; from gptjax.system.files import as_path; from gptjax.storage.run.claim import claim\n"
        "with claim(as_path(sys.argv[1])): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", hold, paused], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        before = snapshot(paused)
        with pytest.raises(gptjax.Error, match="Another trainer is running"):
            train(paused)
        assert snapshot(paused) == before
        other.kill()
    assert train(paused, train__stop_after=9).step == 9


def test_a_lease_holds_while_it_is_renewed(bucket, monkeypatch):
    monkeypatch.setenv("GPTJAX_LEASE_SECONDS", "10")
    with claim(as_path(bucket)) as check:
        with pytest.raises(gptjax.Error, match=f"Another trainer .process {os.getpid()}"), claim(as_path(bucket)):
            pass
        check()


def test_of_two_that_wait_for_a_lease_the_slower_is_refused(tmp_path, monkeypatch):
    folder, leases = as_path(tmp_path), tmp_path / ".leases"
    Lease(folder).close()
    (leases / "1").write_text('{"owner": "a dead trainer", "expires": 1e12}')
    monkeypatch.setattr("time.sleep", lambda _: (leases / "1").rename(leases / "2"))
    with pytest.raises(gptjax.Error, match="Another trainer"):
        Lease(folder)


def test_a_silent_holder_loses_its_lease_and_learns_of_it(bucket, monkeypatch):
    monkeypatch.setenv("GPTJAX_LEASE_SECONDS", "0.5")
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "_keep_renewing", lambda _: None)
        frozen = Lease(as_path(bucket))
    with claim(as_path(bucket)), pytest.raises(gptjax.Error, match="took over"):
        frozen.check()

"""The launch scripts against stand-ins for gcloud and Slurm, and a short soak."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXPERIMENTS = HERE.parents[1] / "experiments"
AWKWARD = '--config.train.sample_prompts=it\'s $(touch made) `a` "b"; c'
needs_linux = pytest.mark.skipif(not shutil.which("setsid"), reason="the workers' commands need Linux")


def program(path, text):
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


def environment(folder):
    return os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "FAKE_CLOUD": str(folder)}


def launch(cloud, mishaps=(), status=0, workdir="gs://bucket/run", patience=30):
    (cloud / "script.json").write_text(json.dumps(mishaps))
    program(cloud / "gcloud", f'exec "{sys.executable}" -S "{HERE / "fake_gcloud.py"}" "$@"')
    program(cloud / "python3", 'mkdir -p .venv-uv/bin && cp "$FAKE_CLOUD/uv" .venv-uv/bin')
    program(
        cloud / "uv", 'echo "$@" >> "$FAKE_CLOUD/installs"; mkdir -p .venv/bin; cp "$FAKE_CLOUD/train" .venv/bin/python'
    )
    program(
        cloud / "train",
        f"""test -f configs/125m.py && printf '%s\\n' "${{@: -1}}" >> "$FAKE_CLOUD/starts"
        echo $$ > pid.new; mv pid.new pid
        until [ -e "$FAKE_CLOUD/go" ]; do sleep 0.02; done; echo the last words; exit {status}""",
    )
    flags = "--name=run1", "--zone=z", "--accelerator=v5e-16", "--spot", "--poll_seconds=0.05"
    flags += (f"--patience_minutes={patience}",)
    command = [sys.executable, EXPERIMENTS / "launch/tpu.py", *flags, "--", f"--workdir={workdir}", AWKWARD]
    return subprocess.run(command, env=environment(cloud), capture_output=True, text=True, timeout=120)


def lines(path):
    return path.read_text().splitlines()


@needs_linux
def test_the_run_outlives_lost_connections_and_a_preemption(tmp_path):
    result = launch(tmp_path, ["drop", "drop", "preempt", "drop"])
    assert result.returncode == 0, result.stderr
    calls = [call for call in map(json.loads, lines(tmp_path / "calls")) if call[0] in ("create", "delete")]
    assert [call[0] for call in calls] == ["create", "delete", "create", "delete"]
    assert {"--spot", "--accelerator-type=v5litepod-16", "--runtime-version=v2-alpha-tpuv5-lite"} <= set(calls[0])
    assert lines(tmp_path / "starts") == [AWKWARD] * 4  # Two workers on each of two slices.
    assert sum("--python 3.12" in line for line in lines(tmp_path / "installs")) == 4
    assert not (tmp_path / "slice").exists()


@needs_linux
@pytest.mark.parametrize(
    ("status", "restarted"), [(2, False), (1, True), pytest.param(75, True, marks=pytest.mark.slow)]
)
def test_a_failed_run_shows_its_log_and_frees_the_slice(tmp_path, status, restarted):
    result = launch(tmp_path, status=status)
    assert result.returncode == status
    assert "the last words" in result.stdout
    assert (len(lines(tmp_path / "starts")) > 2) == restarted
    assert (len(lines(tmp_path / "starts")) == 2 * 21) == (status == 75)
    assert not (tmp_path / "slice").exists()


@needs_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishaps", "billed"),
    [
        (["ssh is down"], False),
        (["scp is down"], False),
        (["scp is down", "delete is down"], True),
        (["ssh goes down"], True),
        (["list goes down"], True),
    ],
    ids=str,
)
def test_a_slice_out_of_reach_is_given_up_and_deleted_unless_it_may_be_training(tmp_path, mishaps, billed):
    try:
        result = launch(tmp_path, mishaps, patience=0.01)
    finally:
        (tmp_path / "go").touch()
    assert result.returncode == 1
    assert "for 0.01 minutes" in result.stderr
    assert (tmp_path / "slice").exists() == billed
    assert ("run1 (v5litepod-16 in z) is still billed" in result.stderr) == billed
    ending = "queued-resources delete run1 --force --zone=z --quiet" if billed else "the slice is deleted."
    assert result.stderr.endswith(f"{ending}\n")


def test_a_work_directory_on_the_slice_is_refused(tmp_path):
    result = launch(tmp_path, workdir="runs/a")
    assert (result.returncode, (tmp_path / "calls").exists()) == (2, False)
    assert "--workdir=gs://" in result.stderr


@pytest.mark.parametrize("signals", [(), ("USR1",), ("TERM",), ("TERM", "TERM"), ("USR1", "TERM")], ids=str)
def test_slurm_waits_for_the_save_and_requeues_only_when_out_of_time(tmp_path, signals):
    program(tmp_path / "srun", 'exec "$@"')
    program(tmp_path / "scancel", 'kill "-${1#--signal=}" "$(cat pid)"; echo >> told')
    program(tmp_path / "scontrol", 'echo "$@" >> events')
    program(
        tmp_path / "train",
        """trap 'stopped=143' TERM; printf '%s\\n' "${@: -1}" >> events; echo $$ > pid.new; mv pid.new pid
        until [ -e go ]; do sleep 0.02; done; sleep 0.1; echo saved >> events; exit ${stopped:-0}""",
    )
    (told := tmp_path / "told").touch()
    env = environment(tmp_path) | {"PYTHON": "train", "SLURM_JOB_ID": "7"}
    with subprocess.Popen([EXPERIMENTS / "launch/slurm.sh", AWKWARD], env=env, cwd=tmp_path) as job:
        while not (tmp_path / "pid").exists() and job.poll() is None:
            time.sleep(0.01)
        for count, name in enumerate(signals):
            job.send_signal(signal.Signals[f"SIG{name}"])
            while len(lines(told)) == count and job.poll() is None:
                time.sleep(0.01)
        (tmp_path / "go").touch()
    assert lines(tmp_path / "events") == [AWKWARD, "saved"] + ["requeue 7"] * ("USR1" in signals)
    assert job.returncode == (143 if signals else 0)


@pytest.mark.parametrize(
    ("statuses", "starts"),
    [([75, 137, 0, 0], 3), ([75, 2, 0], 2), ([1] * 9, 4), ([75] * 30, 21)],
    ids=["passes", "a mistake", "crashes", "an endless outage"],
)
def test_slurm_restarts_on_what_passes_and_stops_on_what_does_not(tmp_path, statuses, starts):
    program(tmp_path / "srun", 'exec "$@"')
    script = f'statuses=(_ {" ".join(map(str, statuses))}); echo >> starts; exit "${{statuses[$(wc -l < starts)]}}"'
    program(tmp_path / "train", script)
    env = environment(tmp_path) | {"PYTHON": "train", "SLURM_JOB_ID": "7", "PAUSE_SECONDS": "0"}
    job = subprocess.run([EXPERIMENTS / "launch/slurm.sh"], env=env, cwd=tmp_path)
    assert (len(lines(tmp_path / "starts")), job.returncode) == (starts, statuses[starts - 1])


@needs_linux
@pytest.mark.slow
def test_a_short_soak():
    faults = ["SIGKILL", "a closed terminal", "a full disk", "a reader", "damage to a checkpoint's arrays"]
    kinds = [*(f"disk:{name}" for name in faults), "bucket:the log refused", "hosts:a host dies"]
    command = [sys.executable, EXPERIMENTS / "soak.py", f"--faults={len(kinds)}", "--only", *kinds]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("After 7 faults, the final weights and all")

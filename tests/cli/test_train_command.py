import json
import os

import pytest
from runs import STEPS, finish, metrics, snapshot, spawn

import gptjax
from gptjax.main import main


def test_json_is_all_that_stdout_holds(run_file, unbroken, tmp_path):
    stdout, stderr = finish(spawn(f"--config={run_file}", "--json", cwd=tmp_path))
    last = metrics(unbroken)[-1]
    expected = {key: last[key] for key in ("step", "loss", "val_loss", "val_bpb")}
    assert json.loads(stdout) == expected | {"workdir": str(tmp_path / "runs/small"), "status": "finished"}
    assert f"step {STEPS}/{STEPS}" in stderr
    assert "\x1b" not in stderr
    assert "its loss a rough guide. A higher data.val_fraction helps." in stderr


def test_a_finished_run_ends_with_samples(run_file, unbroken, capsys):
    flags = ["--config.train.sample_tokens", "30", '--config.train.sample_prompts=["the ", "Z"]']
    assert main([f"--config={run_file}", f"--workdir={unbroken}", *flags]) == 0
    _, sample = capsys.readouterr().out.split("--- sample ---\n")
    assert sample.startswith("the ")
    assert len(sample) == len("the ") + 30 + 1


@pytest.mark.parametrize(("name", "workdir"), [("125m", "runs/125m-trial"), ("125m:full", "runs/125m")])
def test_without_an_accelerator_the_trial_is_chosen_and_announced(monkeypatch, capsys, name, workdir):
    def instead(config, folder, profile):
        raise gptjax.Error(f"{folder} {config.data.source} {config.train.steps}")

    monkeypatch.setattr(gptjax, "train", instead, raising=False)
    main([f"--config={name}", "--config.train.steps=7"])
    notes, trial = capsys.readouterr().err, name == "125m"
    assert ("the short trial" in notes.splitlines()[0]) == trial
    assert f"{workdir} {'python_stdlib' if trial else 'fineweb'} 7" in notes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.data.source=missing.txt"], "missing.txt"),
        (["--config.data.source=empty.txt"], "empty"),
        (["--config.train.stpes=3"], "Did you mean train.steps?"),
        (["--config.model.num_heads=5"], "does not divide"),
        (["--config.mesh.fsdp=2"], "would: 1x1x1"),
        (["--config.train.steps"], "needs a value"),
        (["--workdr=x"], "Did you mean --workdir?"),
        (["--workdir=empty.txt"], "is a file"),
        (["--workdir=s3://bucket/run"], "gs://"),
        (["--process_id=1"], "Give all of"),
    ],
)
def test_a_mistake_is_one_message_and_exit_2(run_file, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert main([f"--config={run_file}", *flags]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert line.startswith("Error: ")
    assert message in line
    assert (output.out, os.listdir(tmp_path)) == ("", ["empty.txt"])


def test_an_unknown_character_in_a_prompt(unbroken, capsys):
    before = snapshot(unbroken)
    assert main(["sample", f"--model={unbroken}", "--prompt=the Zoo"]) == 2
    assert "'Z'" in capsys.readouterr().err
    assert snapshot(unbroken) == before


def test_an_unknown_command(capsys):
    assert main(["sampel"]) == 2
    assert "Did you mean sample?" in capsys.readouterr().err

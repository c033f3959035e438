"""Resuming by the folder alone, restarting, and dry runs."""

import json
import shutil
from pathlib import Path

import pytest
from runs import STEPS, metrics, snapshot, write_corpus

import gptjax
from gptjax.config import Config, build, flatten
from gptjax.main import main
from gptjax.storage.run.claim import claim
from gptjax.system.bucket_path import DiskPath
from gptjax.system.files import as_path, names_in

pytestmark = pytest.mark.one_version
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module", autouse=True)
def programs_are_shared():
    from gptjax.system.runtime import storing_programs

    with storing_programs():
        yield


@pytest.fixture(scope="module")
def project(run_file, tmp_path_factory):
    """A folder with text.txt, and runs/a, which began there with that relative path and has paused at step 10."""
    folder = tmp_path_factory.mktemp("project")
    write_corpus(folder / "text.txt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        gptjax.train(gptjax.load_config(run_file, {"data.source": "text.txt", "train.stop_after": 10}), "runs/a")
    return folder


@pytest.fixture
def paused(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(project / "runs/a", tmp_path / "a")


def contents(folder):
    files = {str(path.relative_to(folder)): content for path, content in snapshot(folder).items()}
    return {name: content for name, content in files.items() if name != ".lock"}


def dry(capsys, *flags):
    capsys.readouterr()
    assert main(["train", "--dry_run", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_folder_alone_resumes_to_the_end_from_anywhere(paused, unbroken):
    Path("text.txt").write_text("Another file of the same name.")
    assert main(["train", f"--workdir={paused}"]) == 0
    assert metrics(paused) == metrics(unbroken)


def test_overrides_act_on_what_was_asked_and_not_on_what_it_resolved_to(run_file, tmp_path):
    asked = {"optimizer.warmup_steps": 30, "data.fit_to_run": True}
    gptjax.train(gptjax.load_config(run_file, asked | {"train.stop_after": 1}), tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["optimizer"]["warmup_steps"], stored["model"]["d_ff"]) == (STEPS // 10, 128)
    more = {"train.steps": 40, "model.d_model": 64}
    recalled, original = gptjax.stored_config(tmp_path, more), gptjax.load_config(run_file, asked | more)
    assert flatten(build(Config, recalled)) == flatten(build(Config, original)) | {"model.vocab_size": 15}


def test_a_mesh_for_other_devices_is_dropped_unless_it_is_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(FIXTURES / "0.1.0")
    run = shutil.copytree(FIXTURES / "0.1.0/toy", tmp_path / "toy")
    settings = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(settings | {"mesh": {"data": None, "fsdp": 1024, "tensor": None}}))
    assert gptjax.stored_config(run).mesh.fsdp is None
    assert "mesh.fsdp=1024 was meant for other devices" in capsys.readouterr().err
    assert gptjax.stored_config(run, {"mesh.data": 2}).mesh.fsdp == 1024


def test_extensions_are_named_and_never_run(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "0.1.0/extended", tmp_path / "run")
    (file := tmp_path / "my parts.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = json.loads((run / "run.json").read_text())
    record["starts"][-1]["code"]["extensions"] = {str(file): ""}
    (run / "run.json").write_text(json.dumps(record))
    assert main(["train", f"--workdir={run}"]) == 2
    assert f"'--import={file}'" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give --minutes or --config to start a run, or --workdir"),
        (["--workdir=nothing"], "There is no run in nothing"),
        (["--workdir=.", "--restart"], "There is one inside it, such as a."),
        (["--workdir=b", "--config.train.branch_from=nothing@3"], "names no run"),
        (["--config.train.branch_from=a@10"], "Give --workdir"),
        (["--workdir=a", "--config.seed=1"], "add --restart"),
        (["--workdir=a", "--restart", "--config.data.source=missing.txt"], "missing.txt"),
        (["--workdir=a", "--restart", "--config.mesh.fsdp=3"], "cannot work"),
        (["--workdir=a", "--restart", "--config.train.branch_from=a@3"], "no checkpoint 3"),
    ],
)
@pytest.mark.parametrize("dry_run", [[], ["--dry_run"]])
def test_a_refusal_changes_nothing(paused, capsys, flags, message, dry_run):
    before = snapshot(paused.parent)
    assert main(["train", *flags, *dry_run]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert (snapshot(paused.parent), list(paused.parent.iterdir())) == (before, [paused])


def test_a_live_run_is_not_restarted(paused):
    before = snapshot(paused)
    for start in (gptjax.train, gptjax.dry_run):
        with claim(as_path(paused)), pytest.raises(gptjax.Error, match="Another trainer"):
            start(None, paused, restart=True)
    assert snapshot(paused) == before


def test_a_dry_run_says_what_would_happen(paused, unbroken, run_file, capsys):
    before = snapshot(paused.parent)
    for flags, expected in {
        (f"--config={run_file}", "--workdir=new"): ("start", 0, STEPS),
        ("--workdir=a", "--config.train.steps=30"): ("resume", 10, 30),
        ("--workdir=a", "--restart"): ("restart", 0, STEPS),
        ("--workdir=new", "--config.train.branch_from=a@10"): ("branch", 10, STEPS),
        (f"--workdir={unbroken}",): ("nothing", STEPS, STEPS),
    }.items():
        plan = dry(capsys, *flags)
        assert (plan["action"], plan["step"], plan["last_step"]) == expected
    assert {"format_version": 1} | plan["config"] == json.loads((unbroken / "config.json").read_text())
    assert (snapshot(paused.parent), list(paused.parent.iterdir())) == (before, [paused])


def test_restarts_keep_each_old_run_and_leave_the_users_files(paused, unbroken, capsys):
    first = contents(paused)
    (paused / "notes.txt").write_text("mine")
    assert main(["train", "--workdir=a", "--restart", "--config.train.stop_after=2"]) == 0
    assert str(paused / "run.set-aside-1") in capsys.readouterr().err
    assert main(["train", "--workdir=a", "--restart", "--config.train.stop_after=3"]) == 0
    assert contents(paused / "run.set-aside-1") == first
    assert (metrics(paused / "run.set-aside-2"), metrics(paused)) == (metrics(unbroken)[:2], metrics(unbroken)[:3])
    assert (paused / "notes.txt").read_text() == "mine"


def test_a_restart_that_is_cut_short_loses_nothing(paused, monkeypatch):
    before, rename = contents(paused), DiskPath.rename

    def dying(path, target):
        if path.name == "tokenizer":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(DiskPath, "rename", dying)
        assert main(["train", "--workdir=a", "--restart"]) == 130
    with pytest.raises(gptjax.Error, match="give --restart again"):
        gptjax.train(None, paused)
    assert main(["train", "--workdir=a", "--restart", "--config.train.stop_after=1"]) == 0
    assert contents(paused / "run.set-aside-1") == before


def test_a_restart_can_branch_from_the_run_that_it_sets_aside(paused, unbroken):
    assert main(["train", "--workdir=a", "--restart", "--config.train.branch_from=a@10"]) == 0
    assert metrics(paused) == metrics(unbroken)[10:]
    assert json.loads((paused / "run.json").read_text())["branch"]["from"] == str(paused / "run.set-aside-1")


@pytest.mark.slow
def test_a_run_on_a_bucket_is_inspected_branched_and_restarted(bucket, run_file, unbroken):
    trunk, branch, seen = f"{bucket}/trunk", f"{bucket}/branch", []

    def look(line):
        if line["step"] == 9:
            seen.append(gptjax.inspect(trunk))

    gptjax.train(gptjax.load_config(run_file, {"train.keep_every": 4, "train.stop_after": 10}), trunk, on_log=look)
    assert (seen[0].status, 4 in seen[0].kept, gptjax.inspect(trunk).status) == ("running", True, "paused")
    texts = [[row.text for row in gptjax.inspect(run, 3).rows] for run in (trunk, unbroken)]
    assert texts[0] == texts[1]

    config = gptjax.stored_config(branch, {"train.branch_from": f"{trunk}@8"})
    assert gptjax.dry_run(config, branch).action == "branch" and not names_in(as_path(branch))
    assert gptjax.train(config, branch).val_loss == metrics(unbroken)[-1]["val_loss"]

    gptjax.train(gptjax.stored_config(trunk, {"data.val_fraction": 0.2, "train.stop_after": 1}), trunk, restart=True)
    aside = f"{trunk}/run.set-aside-1"
    assert (gptjax.inspect(trunk).step, gptjax.inspect(branch).branch["from"]) == (1, aside)
    assert gptjax.train(None, aside).val_loss == metrics(unbroken)[-1]["val_loss"]

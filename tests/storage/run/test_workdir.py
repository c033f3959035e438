"""A work directory's small files under damage and edits, and a reader beside the trainer."""

import json
import shutil
import threading

import numpy as np
import pytest
from damage import NAMES, each_harm, flip, largest_file
from runs import metrics, snapshot

import gptjax
from gptjax.data import load_tokenizer
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.storage.models import open_model
from gptjax.storage.run import arrays
from gptjax.storage.run.claim import Lease
from gptjax.storage.run.workdir import Workdir
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("tensorboard"))


def test_harm_to_any_small_file_changes_nothing(run, capsys):
    def content():
        workdir = Workdir(run)
        return workdir.holds_run(), workdir.read_config(), workdir.read_record(), workdir.read_tokenizer().fingerprint

    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").mkdir()
    sound = content()
    for path, harm in each_harm(run, flips=6):
        assert content() == sound, (path, harm)
        warnings = capsys.readouterr().err
        if path.suffix == ".json" and path.name != "originals.json":
            assert warnings.count(f"{path} is") == 1, (path, harm)


def test_a_flipped_version_is_no_later_format(run):
    flip(run / "run.json", (run / "run.json").read_text().index("1"), bit=1)
    assert json.loads((run / "run.json").read_text())["format_version"] == 3 and Workdir(run).holds_run()


def test_a_run_of_any_name_resumes_exactly_from_harm_to_every_kind_of_file(train, unbroken, tmp_path, capsys):
    run = tmp_path / "".join(NAMES)
    train(run, train__stop_after=8, train__checkpoint_every=4)
    edited = (run / "config.json").read_text().replace('"dropout": 0.1', '"dropout": 0.3')
    (run / "config.json").write_text(edited)
    (run / "run.json").write_text("")
    (run / ".lock").write_text("garbage")
    flip(run / "tokenizer/gptjax_tokenizer.json")
    with largest_file(run / "checkpoints/8").open("r+b") as file:
        file.seek(2000)
        file.write(bytes(64))
    train(run)
    notes = capsys.readouterr().err
    assert "checkpoint 8 is damaged" in notes and "An edit there has no effect" in notes
    assert metrics(run) == metrics(unbroken)
    assert (run / "config.json.set-aside-1").read_text() == edited
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, 4]
    assert open_model(run).config == open_model(unbroken).config and not capsys.readouterr().err


def test_mending_puts_files_back(run):
    sound = snapshot(run)
    (run / "run.json").write_text("")
    shutil.rmtree(run / "tokenizer")
    Workdir(run).mend()
    assert snapshot(run) == sound


def test_a_new_tokenizer_replaces_only_our_files(run):
    (run / "tokenizer/notes.txt").write_text("mine")
    workdir = Workdir(run)
    workdir.write(workdir.read_config(), ByteTokenizer(), {})
    assert (run / "tokenizer/notes.txt").read_text() == "mine" and load_tokenizer(run).kind == "byte"
    assert not list(run.rglob("*set-aside*"))


@pytest.mark.parametrize("lease", ['{"owner": "a", "dxpires": 0}', '{"owner": "a", "expires": []}', "7"])
def test_a_damaged_lease_lapses(tmp_path, monkeypatch, lease):
    monkeypatch.setenv("GPTJAX_LEASE_SECONDS", "0.05")
    (tmp_path / ".leases").mkdir()
    (tmp_path / ".leases/1").write_text(lease)
    Lease(as_path(tmp_path)).close()
    assert [path.name for path in (tmp_path / ".leases").iterdir()] == ["2"]


@pytest.mark.parametrize("checkpoint", ["latest", "best", 20])
def test_a_reader_whose_checkpoint_is_pruned_looks_again(run, monkeypatch, capsys, checkpoint):
    trainer, read = Workdir(run), arrays._Array.read
    params = trainer.read_params()
    newer = {"params": params | {"token_embedding": params["token_embedding"] + 1}}

    def read_after_pruning(*arguments):
        with lock:
            if 21 not in trainer.checkpoints.steps():
                trainer.checkpoints.save(21, newer, {"score": 0.0}, keep=1, keep_best=True)
                trainer.checkpoints.wait()
        return read(*arguments)

    lock = threading.Lock()
    monkeypatch.setattr(arrays._Array, "read", read_after_pruning)
    if checkpoint == 20:
        with pytest.raises(gptjax.Error, match="has no checkpoint 20"):
            Workdir(run).read_params(checkpoint)
    else:
        assert np.array_equal(Workdir(run).read_params(checkpoint)["token_embedding"], params["token_embedding"] + 1)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["21"] and not capsys.readouterr().err

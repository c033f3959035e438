"""The model in `train.init_from`: what a run may change of it, and how it is known again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from runs import snapshot
from safetensors.numpy import load_file, save_file

import gptjax
from gptjax.config import Config, build
from gptjax.run.source import require_one_source
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.models import export_model, open_model
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version

RELEASE = Path(__file__).parents[1] / "fixtures/0.1.0"
# With a rate of 0, a run's weights are those that it read. One step is all of it, so a resume compiles nothing.
TUNING = {"train__init_from": "model", "model__context_length": 4, "train__steps": 1, "optimizer__learning_rate": 0}


@pytest.fixture(scope="module")
def tuned(train, unbroken, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    export_model(open_model(unbroken), folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train("sweep/run", **TUNING)
    return folder


@pytest.fixture
def here(tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tuned, tmp_path / "copy"))


def nudge(model):
    """One weight, with the file's size and times as they were."""
    tensors = load_file(path := Path(model, "layer_001.safetensors"))
    tensors["mlp.up.bias"][5] += 1e-3
    kept = shutil.copy2(path, "kept")
    save_file(tensors, path)
    shutil.copystat(kept, path)


def test_a_shorter_context_keeps_the_first_positions(tuned, unbroken):
    short, whole = gptjax.load(tuned / "sweep/run"), gptjax.load(unbroken)
    assert short.config.context_length == 4
    np.testing.assert_array_equal(short.params["position_embedding"], np.array(whole.params["position_embedding"])[:4])


def test_a_resume_refuses_a_changed_model_and_names_a_way_forward(here, train):
    nudge("model")
    before = snapshot(Path("sweep"))
    with pytest.raises(gptjax.Error, match=r"fingerprint differs.*--config\.train\.init_from=\S+/sweep/run\. "):
        train("sweep/run", **TUNING)
    assert snapshot(Path("sweep")) == before
    assert train("sweep/run", **TUNING | {"train__init_from": "sweep/run"}).status == "finished"


def test_the_model_may_move_or_go_but_another_cannot_take_its_place(here, train, capsys):
    Path("model").rename("moved")
    train("sweep/run", **TUNING | {"train__init_from": "moved"})
    assert "cannot be compared" not in capsys.readouterr().err
    train("sweep/run", **TUNING)
    assert "cannot be compared" in capsys.readouterr().err
    nudge("moved")
    with pytest.raises(gptjax.Error, match="fingerprint differs"):
        train("sweep/run", **TUNING | {"train__init_from": "moved"})


def test_a_run_from_before_fingerprints_resumes_with_the_flags_that_it_passed_over(here, train, run_file, capsys):
    with pytest.raises(gptjax.Error, match=r"model\.d_model=64 cannot apply"):
        train("sweep/run", **TUNING, model__d_model=64)
    config = gptjax.load_config(run_file, {"train.init_from": "model", "model.d_model": 64})
    with pytest.raises(gptjax.Error, match=r"model\.d_model=64 cannot apply"):
        gptjax.sweep(config, "sweep", {"seed": [1]}, dry_run=True)
    record = json.loads(Path("sweep/run/run.json").read_text())
    del record["init_from"]
    Path("sweep/run/originals.json").unlink()
    Path("sweep/run/run.json").write_text(json.dumps(record))
    nudge("model")
    assert train("sweep/run", **TUNING, model__d_model=64).status == "finished"
    assert "replaces the config's model.d_model" in capsys.readouterr().err
    assert len(gptjax.sweep(config, "sweep", {"seed": [1]}, dry_run=True)) == 1


def test_a_sweeps_later_run_is_held_to_the_model_of_its_earlier_ones(here, run_file):
    config = build(Config, gptjax.load_config(run_file, {"train.init_from": "model"}))
    require_one_source(config, "sweep/later")
    nudge("model")
    require_one_source(config, "other/first")
    with pytest.raises(gptjax.Error, match="model has changed since run began"):
        require_one_source(config, "sweep/later")


def test_a_work_directory_changes_with_its_newest_checkpoint(unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    assert fingerprint(str(copy)) == fingerprint(str(unbroken)) != fingerprint(str(RELEASE / "adamw"))
    shutil.rmtree(copy / "checkpoints/20")
    assert fingerprint(str(copy)) not in (None, fingerprint(str(unbroken)))


def test_a_model_has_the_same_fingerprint_on_a_bucket(bucket, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"large": np.arange(10**5, dtype=np.float32), "small": np.ones(3)}, tmp_path / "model.safetensors")
    for path in tmp_path.iterdir():
        (as_path(bucket) / "model" / path.name).write_bytes(path.read_bytes())
    assert fingerprint(f"{bucket}/model") == fingerprint(str(tmp_path)) is not None


def test_a_sweep_makes_both_checks_before_it_trains(here, run_file):
    config = gptjax.load_config(run_file, {"train.init_from": "model"})
    with pytest.raises(gptjax.Error, match="muon_rms has no effect"):
        gptjax.sweep(config, "sweep", {"optimizer.muon_rms": [0.1, 0.2]})
    nudge("model")
    with pytest.raises(gptjax.Error, match=r"none has\. train\.init_from=model has changed"):
        gptjax.sweep(config, "sweep", {"seed": [1]})

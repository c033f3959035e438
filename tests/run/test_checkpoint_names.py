"""`RUN@STEP` wherever a model is named, and `train.keep_every`, which keeps the steps to name."""

import json
import shutil

import numpy as np
import pytest
from runs import metrics

import gptjax
from gptjax.main import main
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run.workdir import Workdir

pytestmark = pytest.mark.one_version


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """Each start has another keep_every."""
    workdir = tmp_path_factory.mktemp("kept")
    often = {"train__checkpoint_every": 2, "train__keep_checkpoints": 2, "train__keep_best": False}
    train(workdir, train__keep_every=3, train__stop_after=8, **often)
    assert Workdir(workdir).checkpoints.steps() == [3, 6, 8]
    train(workdir, train__keep_every=4, train__stop_after=13, **often)
    train(workdir, **often)
    return workdir


def embedding(model, **options):
    return np.asarray(gptjax.load(model, **options).params["token_embedding"])


def test_kept_steps_outlast_a_resume_that_changes_or_drops_keep_every(run, unbroken):
    assert Workdir(run).checkpoints.steps() == [3, 6, 8, 12, 18, 20]
    assert metrics(run) == metrics(unbroken)


def test_a_name_with_a_step_is_that_checkpoint(run):
    at_6 = embedding(run, checkpoint=6)
    assert not np.array_equal(at_6, embedding(run))
    np.testing.assert_array_equal(embedding(f"{run}@6"), at_6)
    np.testing.assert_array_equal(embedding(f"{run}/@6", checkpoint=6), at_6)
    for name in ("best", "latest"):
        np.testing.assert_array_equal(embedding(f"{run}@{name}"), embedding(run, checkpoint=name))
    assert fingerprint(f"{run}@20") == fingerprint(str(run)) != fingerprint(f"{run}@6") is not None


def test_a_path_that_exists_wins(run, tmp_path):
    shutil.copytree(run, tmp_path / "a")
    gptjax.load(f"{run}@3").export(tmp_path / "a@6")
    np.testing.assert_array_equal(embedding(tmp_path / "a@6"), embedding(run, checkpoint=3))
    with pytest.raises(gptjax.Error, match="a@6 is not a work directory, so it has no checkpoint 3"):
        gptjax.load(tmp_path / "a@6@3")


def test_a_step_that_is_not_kept_and_a_clash_are_refused(run, train, tmp_path, capsys):
    with pytest.raises(gptjax.Error, match=r"no checkpoint 7\. Choose latest, best, or one of: 3, 6, 8, 12, 18, 20"):
        train(tmp_path / "new", train__init_from=f"{run}@7")
    assert not (tmp_path / "new").exists()
    assert main(["export", f"--model={run}@6", "--checkpoint=3", f"--out={tmp_path / 'out'}"]) == 2
    assert "names a checkpoint, and so does --checkpoint=3" in capsys.readouterr().err
    with pytest.raises(gptjax.Error, match="There is no model at"):
        gptjax.load(tmp_path / "absent@6")


def test_a_run_starts_from_a_named_step_and_knows_it_again(run, train, tmp_path):
    frozen = {"optimizer__learning_rate": 0.0, "train__stop_after": 1}
    train(tmp_path, train__init_from=f"{run}@6", data__tokenizer=f"{run}@best", **frozen)
    np.testing.assert_array_equal(embedding(tmp_path), embedding(run, checkpoint=6))
    assert json.loads((tmp_path / "run.json").read_text())["init_from"]["fingerprint"] == fingerprint(f"{run}@6")
    with pytest.raises(gptjax.Error, match="its fingerprint differs"):
        train(tmp_path, train__init_from=f"{run}@8", **frozen)

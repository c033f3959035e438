"""`train.branch_from`: a branch against the run that had its settings from the start, and what it must refuse."""

import json
import shutil

import jax
import numpy as np
import pytest
from runs import metrics, snapshot, write_corpus

import gptjax
from gptjax.research.report.lineage import with_trunks
from gptjax.research.results import find_runs
from gptjax.run.branch import Fork
from gptjax.storage.run.workdir import Workdir

pytestmark = pytest.mark.one_version

# The trunk's rate falls after step 12, and that of 12 steps after step 8. Both have dropout.
WSD = {"optimizer__schedule": "wsd", "optimizer__decay_fraction": 0.5}
SHORT = WSD | {"train__steps": 12}


@pytest.fixture(scope="module")
def trunk(train, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trunk")
    train(workdir, train__keep_every=4, **WSD)
    return workdir


@pytest.fixture(scope="module")
def short(train, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("short")
    train(workdir, **SHORT)
    return workdir


def record(workdir):
    return json.loads((workdir / "run.json").read_text())


def assert_same_end(branch, run, step):
    assert metrics(branch) == metrics(run)[step:]
    jax.tree.map(np.testing.assert_array_equal, Workdir(branch).read_params(), Workdir(run).read_params())


def test_a_cooldown_is_the_shorter_run_and_leaves_its_trunk_alone(train, trunk, short, tmp_path, capsys):
    before = snapshot(trunk)
    result = train(tmp_path, train__branch_from=f"{trunk}@8", **SHORT)
    assert_same_end(tmp_path, short, 8)
    assert (result.step, result.status) == (12, "finished")
    assert snapshot(trunk) == before
    said = capsys.readouterr().err
    assert f"from step 8 of {trunk}. It changes train.steps from 20 to 12." in said and "schedule" not in said
    branch = record(tmp_path)["branch"]
    assert (branch["from"], branch["step"], branch["changed"]) == (str(trunk), 8, {"train.steps": [20, 12]})


def test_auto_is_the_last_step_before_the_schedules_part(train, trunk, short, tmp_path):
    train(tmp_path, train__branch_from=f"{trunk}@auto", **SHORT)
    assert record(tmp_path)["branch"]["step"] == 8
    with pytest.raises(gptjax.Error, match=r"leaves the trunk's at step 1\. Name one of: 4, 8, "):
        train(tmp_path / "new", train__branch_from=f"{trunk}@auto", optimizer__learning_rate=1e-3, **SHORT)


def test_a_schedule_that_parts_before_the_branch_is_told_and_then_followed(train, trunk, tmp_path, capsys):
    train(tmp_path, train__branch_from=f"{trunk}@16", **WSD | {"optimizer__schedule": "constant"})
    assert "differs from the trunk's at step 13, before the branch begins" in capsys.readouterr().err
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx([3e-3] * 4)


def test_a_branch_needs_its_trunk_only_to_begin_and_can_be_a_trunk(train, trunk, short, tmp_path, monkeypatch):
    copy, branch = shutil.copytree(trunk, tmp_path / "trunk"), tmp_path / "branch"
    command = SHORT | {"train__branch_from": f"{copy}@4", "train__keep_every": 3}
    copy_to = Fork.copy_to

    def killed(*arguments):
        copy_to(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Fork, "copy_to", killed)
        train(branch, **command)
    moved = copy.rename(tmp_path / "moved")
    train(branch, **command, train__stop_after=5)
    with pytest.raises(gptjax.Error, match=r"holds another run: it branched from .*trunk@4"):
        train(branch, **command | {"train__branch_from": f"{moved}@8"})
    train(branch, **command | {"train__branch_from": f"{moved}@4"})
    assert_same_end(branch, short, 4)
    assert record(branch)["branch"]["from"] == str(copy)

    train(tmp_path / "twig", **command | {"train__branch_from": f"{branch}@9"})
    assert_same_end(tmp_path / "twig", short, 9)


def test_best_is_pinned_at_the_first_start_and_a_branch_ranks_only_its_own_steps(train, tmp_path):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    train(trunk, train__stop_after=10, **WSD)
    train(branch, train__branch_from=f"{trunk}@best", train__stop_after=11, **WSD)
    assert Workdir(branch).checkpoints.best() is None
    train(trunk, **WSD)
    assert Workdir(trunk).checkpoints.best() == 20
    train(branch, train__branch_from=f"{trunk}@best", **WSD)
    assert_same_end(branch, trunk, 10)


def test_other_data_is_read_with_the_trunks_tokenizer_also_after_a_resume(train, trunk, tmp_path, capsys):
    (other := tmp_path / "other.txt").write_text(write_corpus(other, seed=1).read_text().replace("c", "t"))
    command = SHORT | {"train__branch_from": f"{trunk}@8", "data__source": other}
    train(tmp_path / "branch", **command, train__stop_after=9)
    assert "Its data is not the trunk's" in capsys.readouterr().err
    assert train(tmp_path / "branch", **command).status == "finished"
    ours, theirs = record(tmp_path / "branch")["data"], record(trunk)["data"]
    assert ours["tokenizer"] == theirs["tokenizer"] and ours["fingerprint"] != theirs["fingerprint"]


def test_a_branch_keeps_data_that_was_cut_to_the_trunk_and_the_trunks_raises(train, tmp_path, capsys):
    trunk, fitted = tmp_path / "trunk", {"data__fit_to_run": True, "train__keep_every": 7, "train__steps": 12}
    train(trunk, **fitted | {"train__steps": 6})
    train(trunk, **fitted)
    capsys.readouterr()
    train(tmp_path / "branch", train__branch_from=f"{trunk}@7", **fitted)
    assert_same_end(tmp_path / "branch", trunk, 7)
    said = capsys.readouterr().err
    assert f"data.max_tokens={6 * 8 * 16 + 17}" in said and "schedule differs" not in said


def test_a_branch_may_switch_the_skipping_of_spikes_on_and_off(train, trunk, short, tmp_path):
    on, command = tmp_path / "on", SHORT | {"train__keep_every": 2}
    train(on, train__branch_from=f"{trunk}@4", train__skip_spikes=100.0, **command)
    train(tmp_path / "still", train__branch_from=f"{on}@6", train__skip_spikes=100.0, **command)
    train(tmp_path / "off", train__branch_from=f"{on}@6", **command)
    assert_same_end(tmp_path / "still", on, 2)
    assert [line["loss"] for line in metrics(tmp_path / "off")] == pytest.approx(
        [x["loss"] for x in metrics(short)[6:]]
    )


def test_a_trunk_that_began_from_a_model_is_branched_without_that_model(train, trunk, tmp_path):
    gptjax.load(trunk).export(model := tmp_path / "model")
    command = WSD | {"train__init_from": model, "train__keep_every": 16}
    train(tmp_path / "tuned", **command)
    shutil.rmtree(model)
    train(tmp_path / "branch", **command, train__branch_from=f"{tmp_path / 'tuned'}@16")
    assert_same_end(tmp_path / "branch", tmp_path / "tuned", 16)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("model.d_model", 64), ("model.num_heads", 2), ("model.qk_norm", True), ("model.mlp", "swiglu")],
        *[("optimizer.name", "muon"), ("train.trainable", ["blocks.*"]), ("train.init_from", "model")],
        *[("data.tokenizer", "byte"), ("data.tokenizer", "word")],
        *[("seed", 1), ("train.batch_size", 4), ("train.sequence_length", 8)],
        *[("train.steps", 8), ("train.stop_after", 7)],
    ],
)
def test_what_the_stored_state_cannot_take_is_refused_by_name(train, trunk, tmp_path, key, value):
    with pytest.raises(gptjax.Error, match=rf"cannot change {key} from|^{key}={value} is not past step 8"):
        train(tmp_path / "new", train__branch_from=f"{trunk}@8", **WSD | {key: value})
    assert not (tmp_path / "new").exists()


def test_a_trunk_is_followed_when_a_restart_sets_it_aside(train, trunk, tmp_path, capsys):
    first, branch = shutil.copytree(trunk, tmp_path / "trunk"), tmp_path / "branch"
    train(branch, train__branch_from=f"{first}@8", optimizer__weight_decay=0.5, train__stop_after=9, **WSD)
    gptjax.train(gptjax.stored_config(first, {"optimizer.clip_norm": 0.01, "train.stop_after": 8}), first, restart=True)
    aside = str(first / "run.set-aside-1")
    assert gptjax.inspect(branch).branch == {"from": aside, "step": 8}
    assert gptjax.inspect(branch, 3).workdir == str(with_trunks(find_runs(branch))[0][0].trunk.path) == aside
    gptjax.dry_run(None, branch, restart=True)
    assert f"For the old trunk, give --config.train.branch_from={aside}@8." in capsys.readouterr().err
    assert gptjax.stored_config(branch, {"train.branch_from": f"{aside}@4"}).optimizer.weight_decay == 0.5


def test_a_wrong_step_or_place_is_refused(train, trunk, tmp_path):
    before = snapshot(trunk)
    for name, workdir, message in (
        (f"{trunk}@7", tmp_path / "new", r"no checkpoint 7\. .* one of: 4, 8, 12, 16, 20"),
        (f"{tmp_path}/absent@8", tmp_path / "new", "names no run"),
        (f"{trunk}@8", trunk, "give it a new --workdir"),
    ):
        with pytest.raises(gptjax.Error, match=message):
            train(workdir, train__branch_from=name, **WSD)
    assert not (tmp_path / "new").exists() and snapshot(trunk) == before

"""A sweep of branches: one trunk a seed gives runs of several lengths."""

import shutil

import pytest
from runs import metrics

import gptjax
from gptjax.research.likeness import caveats
from gptjax.research.report.comparison import compare
from gptjax.research.results import find_runs
from gptjax.research.scaling.points import read_points

pytestmark = pytest.mark.one_version

WSD = {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.5}


@pytest.fixture(scope="module")
def trunks(run_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trunks")
    return folder, gptjax.sweep(gptjax.load_config(run_file, WSD | {"train.keep_every": 4}), folder, {"seed": [0, 1]})


def test_each_run_finds_its_trunk_and_counts_its_whole_length(run_file, trunks, tmp_path):
    copy, folder = shutil.copytree(trunks[0], tmp_path / "trunks"), tmp_path / "branches"
    config = gptjax.load_config(run_file, WSD | {"train.branch_from": f"{copy}@auto"})
    grid = {"train.steps": [12, 20], "seed": [0, 1]}
    results = gptjax.sweep(config, folder, grid)
    for branch, trunk in zip(results[2:], trunks[1], strict=True):
        assert metrics(branch.workdir) == metrics(trunk.workdir)[16:]
    assert [metrics(each.workdir)[0]["step"] for each in results[:2]] == [9, 9]

    comparison = compare(find_runs(folder))
    assert (comparison.keys, comparison.warnings) == (["train.steps"], [])
    assert [len(group.runs) for group in comparison.groups] == [2, 2]
    assert read_points(folder, 0, False)[:, 1].tolist() == [12 * 8 * 16] * 2 + [20 * 8 * 16] * 2

    shutil.rmtree(copy)
    assert gptjax.sweep(config, folder, grid) == results


def test_no_run_starts_if_one_cannot_branch(run_file, trunks, tmp_path):
    trunk = trunks[1][0].workdir
    for grid, message in (
        ({"train.branch_from": [f"{trunk}@8", f"{trunk}@7"]}, "Run 1 .* no checkpoint 7"),
        ({"train.branch_from": [f"{trunk}@8"], "seed": [0, 1]}, "Run 1 .* cannot change seed from 0 to 1"),
        ({"train.branch_from": [f"{trunks[0]}@8"], "seed": [0, 2]}, "Run 1 .* none of 2 runs"),
        ({"train.branch_from": [f"{trunk}@auto"], "train.steps": [12, 4]}, "Run 1 .* no checkpoint for this run"),
    ):
        with pytest.raises(gptjax.Error, match=message):
            gptjax.sweep(gptjax.load_config(run_file, WSD), tmp_path, grid)
        assert not list(tmp_path.iterdir())


def test_branches_that_are_no_ordinary_runs_or_began_apart_are_told(trunks):
    runs = find_runs(trunks[0])
    for run, fingerprint in zip(runs, "ab", strict=True):
        run.record["branch"] = {"name": "t@best", "from": "/t", "fingerprint": fingerprint, "schedule_differs_at": 3}
    assert ["began from different checkpoints" in text for text in caveats(runs)] == [True]
    runs[0].settings["train.steps"] = 12
    assert "no ordinary runs of their lengths" in caveats(runs)[1]
    for changed, told in (("train.steps", False), ("optimizer.weight_decay", True)):
        for run in runs:
            run.record["branch"] = {"name": "t@auto", "from": "/t", "changed": {changed: [5, 1]}}
        assert any("no ordinary runs" in text for text in caveats(runs)) == told

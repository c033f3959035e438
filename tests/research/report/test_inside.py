"""What a report shows of each run's inside, and of branches."""

import csv
import json
import shutil

import numpy as np
import pytest
from written_runs import Page, write_run

import gptjax
from gptjax.research.figures import Series
from gptjax.research.report import plots
from gptjax.research.report.closeup import closeup, pooled
from gptjax.research.report.comparison import compare
from gptjax.research.report.lineage import with_trunks
from gptjax.research.results import find_runs

pytestmark = pytest.mark.one_version

A_STEP = 16 * 128
HOSTILE = "=</pre><script>$\\x$"


def log(run, lines):
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def branch_of(trunk, **record):
    origin = {"from": str(trunk), "step": 50, "changed": {"optimizer.learning_rate": [1e-3, 1e-4]}}
    settings = {"optimizer.learning_rate": 1e-4, "train.branch_from": f"{trunk}@50"}
    return write_run(trunk.parent, 2.0, settings, (51, 75, 100), name="branch", branch=origin, **record)


def test_the_page_has_every_figure_warning_and_sample_as_text(tmp_path):
    lines = [{"step": step, "loss": 9.0 if step == 60 else 2.0, HOSTILE: step} for step in range(1, 101)]
    for line in lines[9::10]:
        line |= {"val_loss": 2.0, "val_loss/code": 1.25, "eval/mine/acc": 0.5}
        line["layers"] = {"grad_norm": [1, 2, 700 if line["step"] == 30 else 3, 4]}
        line["samples"] = [{"prompt": "Once ", "text": f"{line['step']} {HOSTILE}"}]
    log(run := write_run(tmp_path, 2.0, {"model.num_layers": 4}), lines)
    report, page = gptjax.report(tmp_path), Page(tmp_path)
    (warning,) = report.run_warnings[run.name]
    assert (warning.kind, warning.step) == ("spike", 60) and warning.text in page.text
    assert "largest: 700 at step 30, layer 2" in page.drawn
    assert {"val_loss/code", "eval/mine/acc", "layers/grad_norm", HOSTILE} <= set(page.drawn)
    assert all(f"Once {step} {HOSTILE}" in page.text for step in range(10, 101, 10))
    assert "script" not in page.tags and all(link.startswith("data:") for link in page.links)
    (row,) = csv.DictReader((tmp_path / "runs.csv").open())
    assert (row["val_loss/code"], row["warnings"], row[f"'{HOSTILE}"]) == ("1.25", "spike at step 60", "100.0")


def test_a_step_that_only_one_seed_logged_is_not_the_mean_of_all(tmp_path):
    write_run(tmp_path, 2.0, {"seed": 0})
    write_run(tmp_path, 3.0, {"seed": 1}, steps=(1, 50, 70, 100))
    line = plots.curves(compare(find_runs(tmp_path))).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[50 * A_STEP, 3.0], [100 * A_STEP, 2.5]]


def test_one_step_in_a_hundred_thousand_stays_in_the_pictures(tmp_path):
    steps, values = np.arange(1, 100_001), np.ones((100_000, 3))
    values[76_543, 1], values[12_345, 2] = 50, np.nan
    image, _ = pooled(Series(steps, values), 100)
    assert np.argwhere(image == 50).tolist() == [[1, 76]] and np.argwhere(np.isnan(image)).tolist() == [[2, 12]]
    run = write_run(tmp_path, 2.0, {"train.steps": 100_000})
    log(run, ({"step": int(step), "loss": loss} for step, loss in zip(steps, values[:, 1], strict=True)))
    drawn = np.concatenate([line.get_xydata() for line in closeup(find_runs(run)[0], [], 100).axes[0].lines[:2]])
    assert len(drawn) < 1000 and [76_544, 50] in drawn.tolist()


@pytest.mark.parametrize("moved", [False, True])
def test_a_branch_goes_on_from_its_trunk_and_counts_its_cost(tmp_path, moved):
    (folder := tmp_path / "runs").mkdir()
    branch_of(write_run(folder, 3.0, {"optimizer.learning_rate": 1e-3}, name="trunk"), flops_per_token=1000)
    folder = folder.rename(tmp_path / "moved") if moved else folder
    runs, gone = with_trunks(find_runs(folder / "branch"))
    assert (runs[0].trunk.path.name, gone) == ("trunk", [])
    tokens = [line.get_xydata().tolist() for line in plots.curves(compare(runs)).axes[0].lines]
    assert [[50 * A_STEP, 3.5], [75 * A_STEP, 2.25], [100 * A_STEP, 2.0]] in tokens
    (group,) = gptjax.report(folder / "branch").groups
    assert (group["flops"], group["own_flops"]) == (50 * A_STEP * (3000 + 1000), 50 * A_STEP * 1000)


def test_a_trunk_that_is_gone_or_replaced_is_told_and_not_drawn(tmp_path):
    branch = branch_of(write_run(tmp_path, 3.0, {"optimizer.learning_rate": 1e-3}, name="trunk"))
    shutil.rmtree(tmp_path / "trunk")
    for _ in range(2):
        runs, (warning,) = with_trunks(find_runs(branch))
        assert runs[0].trunk is None and "no longer at" in warning
        write_run(tmp_path, 3.0, {"optimizer.learning_rate": 5e-3}, name="trunk")

import json
from pathlib import Path

import pytest
from runs import finish, metrics, spawn
from scipy import stats


@pytest.mark.slow
def test_the_quick_study_pairs_each_change_with_the_recipe(tmp_path):
    options = {"program": ("-m", "experiments.ablation"), "cwd": Path(__file__).parents[2]}
    table, _ = finish(spawn("--quick", f"--workdir={tmp_path}", **options))
    losses = {"muon": {}, "adamw": {}}
    for path in tmp_path.glob("Python/*/config.json"):
        config = json.loads(path.read_text())
        losses[config["optimizer"]["name"]][config["seed"]] = metrics(path.parent)[-1]["val_loss"]
    low, high = stats.ttest_rel(
        *([losses[name][s] for s in range(3)] for name in ("adamw", "muon"))
    ).confidence_interval()
    assert f"| AdamW for Muon | {(low + high) / 2:+.3f} ± {(high - low) / 2:.3f} |" in table
    assert (tmp_path / "plot.png").exists()

import json
from pathlib import Path

import pytest
from runs import finish, metrics, spawn


@pytest.mark.slow
def test_the_quick_study_predicts_a_run_that_it_did_not_fit(tmp_path):
    options = {"program": ("-m", "experiments.scaling_law"), "cwd": Path(__file__).parents[2]}
    finish(spawn("--quick", f"--workdir={tmp_path}", **options))
    results = json.loads((tmp_path / "results.json").read_text())
    (N, D, loss), law = results["held_out"], results["law"]
    assert max(size * tokens for size, tokens, _ in results["points"]) == pytest.approx(N * D / 4, rel=0.01)
    assert len(results["points"]) == 9
    assert json.loads((tmp_path / "held_out/run.json").read_text())["parameters"] == N
    assert loss == metrics(tmp_path / "held_out")[-1]["val_loss"] < min(point[2] for point in results["points"])
    assert results["predicted"] == pytest.approx(law["E"] + law["A"] / N ** law["alpha"] + law["B"] / D ** law["beta"])
    assert (tmp_path / "plot.png").exists()

"""The distillation objective against NumPy, with a tiny teacher; and the study's quick version, with GPT-2."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from hub import run_study_of_gpt2
from small_models import log_softmax

import gptjax

ROOT = Path(__file__).parents[2]
CYCLE, T = "abcdefgh", 8


@pytest.fixture(scope="module")
def study():
    importlib.reload(importlib.import_module("experiments.distillation.extension"))
    return importlib.import_module("experiments.distillation.__main__")


@pytest.fixture(scope="module")
def config(tmp_path_factory, study):
    """The quick config, on a text of one letter, so that all batches are alike, and a teacher that has read a cycle."""
    folder = tmp_path_factory.mktemp("distillation")
    (folder / "cycle.txt").write_text(CYCLE * 100)
    (folder / "same.txt").write_text("a" * 800)

    def load(source="same.txt", **overrides):
        settings = {"data.source": str(folder / source), "data.tokenizer": "byte", "data.val_fraction": 0.1}
        settings |= {"model.context_length": T, "train.teacher": str(folder / "teacher"), "train.steps": 30}
        settings |= {"optimizer.name": "adamw", "optimizer.learning_rate": 0.05, "train.log_every": 1}
        settings |= {"data.max_val_tokens": 64}  # Short of the end of the document.
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        return gptjax.load_config(f"{ROOT}/experiments/distillation/config.py:quick", settings | overrides)

    gptjax.train(load("cycle.txt", train__objective="next_token"), folder / "teacher")
    return load


def log_probs(model):
    lm = gptjax.load(model)
    return log_softmax(lm.logits([lm.tokenizer.encode("a" * T)])[0])


@pytest.mark.one_version
def test_the_student_learns_the_mixture_and_logs_its_parts(study, config, tmp_path):
    share, a, workdir = 0.75, ord("a"), tmp_path / "student"
    with pytest.raises(gptjax.Error, match="paused"):
        study.train(config(train__teacher_share=share, train__stop_after=2), workdir)
    student, teacher = log_probs(workdir), log_probs(config().train.teacher)
    run = study.train(config(train__teacher_share=share), workdir)

    expected = {"student_loss": -student[:, a].mean(), "teacher_loss": -teacher[:, a].mean()}
    expected["divergence"] = (np.exp(teacher) * (teacher - student)).sum(-1).mean()
    expected["loss"] = (1 - share) * expected["student_loss"] + share * expected["divergence"]
    assert {key: run["metrics"][2][key] for key in expected} == pytest.approx(expected, rel=1e-4)

    # The mixture minimises the loss. The text alone would give everything to "a".
    mixture = share * np.exp(teacher) + (1 - share) * (np.arange(teacher.shape[1]) == a)
    np.testing.assert_allclose(np.exp(log_probs(workdir)).mean(0), mixture.mean(0), atol=0.05)
    assert mixture[:, ord("b")].mean() > 0.5
    assert run["val_loss"] == pytest.approx(-log_probs(workdir)[:, a].mean(), rel=1e-4)
    assert study.train(config(train__teacher_share=share), workdir) == run  # With the time that it took at first.


@pytest.mark.one_version
def test_with_no_share_for_the_teacher_the_student_is_its_twin(study, config, tmp_path):
    student = study.train(config("cycle.txt", train__teacher_share=0.0), tmp_path / "student")
    twin = map(json.loads, Path(config().train.teacher, "metrics.jsonl").read_text().splitlines())
    assert [line["loss"] for line in student["metrics"]] == pytest.approx([line["loss"] for line in twin], abs=1e-3)


@pytest.mark.one_version
def test_a_share_above_one_is_refused(config, tmp_path):
    with pytest.raises(gptjax.Error, match="between 0 and 1"):
        gptjax.train(config(train__teacher_share=1.5), tmp_path)


@pytest.mark.one_version
def test_differences_are_paired_by_seed(study):
    """They are 1, 2 and 3, and Student's t for two degrees of freedom is 4.303."""
    assert study.difference([11, 22, 33], [10, 20, 30]) == f"+2.000 ± {4.303 / 3**0.5:.3f}"


@pytest.mark.slow
@pytest.mark.optimized
def test_gpt2_teaches(tmp_path, data_file):
    run_study_of_gpt2("distillation", tmp_path, data_file)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    (student,), (twin,) = runs["student"], runs["twin"]
    first = student["metrics"][0]
    assert first["student_loss"] == pytest.approx(twin["metrics"][0]["loss"], abs=1e-4)  # One model, one batch.
    assert first["student_loss"] == pytest.approx(np.log(50_257), abs=0.1)
    assert first["teacher_loss"] < 7 and first["divergence"] > 3
    assert first["loss"] == pytest.approx((first["student_loss"] + first["divergence"]) / 2, rel=1e-5)
    assert student["val_loss"] < np.log(50_257) and student["cpu_seconds"] > twin["cpu_seconds"]

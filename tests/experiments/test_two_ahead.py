"""The second head: its targets, its loss against a known entropy, and the model that is left without it."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gptjax

pytestmark = pytest.mark.one_version

ROOT = Path(__file__).parents[2]
V, D, T, WEIGHT = 8, 16, 16, 0.5
LETTERS = "abcdefgh"


@pytest.fixture(scope="module")
def study():
    importlib.reload(importlib.import_module("experiments.two_ahead.extension"))
    return importlib.import_module("experiments.two_ahead.__main__")


def train(workdir, settings):
    config = gptjax.load_config(f"{ROOT}/experiments/two_ahead/config.py:quick", {"data.tokenizer": "char"} | settings)
    lines = []
    gptjax.train(config, workdir, on_log=lines.append)
    return lines


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    """On a walk round the letters, by 1 or 2 at the toss of a coin."""
    folder = tmp_path_factory.mktemp("walk")
    places = np.random.default_rng(0).integers(1, 3, 50_000).cumsum() % V
    (folder / "walk.txt").write_text("".join(LETTERS[place] for place in places))
    settings = {"data.source": str(folder / "walk.txt"), "data.document_masks": False, "train.ahead_weight": WEIGHT}
    return folder / "run", train(folder / "run", settings | {"optimizer.learning_rate": 0.02})


@pytest.mark.parametrize(
    ("segments", "expected"),
    [(None, [1, 1, 1, 0, 0.5, 1, 1, 1, 0]), (np.array([[0, 0, 0, 0, 1, 1, 1, 1, 1]]), [1, 1, 0, 0, 0.5, 1, 1, 0, 0])],
)
def test_a_target_keeps_its_weight_and_stays_in_the_row_and_the_document(study, segments, expected):
    tokens, weights = np.arange(10, 20)[None], np.array([[1, 1, 1, 1, 0, 0.5, 1, 1, 1]])
    ahead = study.extension.two_ahead(gptjax.Batch(tokens[:, :-1], tokens[:, 1:], weights, segments))
    assert ahead.targets_BT[0, :-1].tolist() == list(range(12, 20))
    assert ahead.weights_BT[0].tolist() == expected


def test_both_losses_fall_from_guessing_to_the_entropy(run):
    first, *_, last = lines = run[1]
    np.testing.assert_allclose([first["loss"], first["ahead_loss"]], np.log(V), atol=0.08)
    # One toss is 1 bit. Two move by 2, 3 or 4, with chances of 1/4, 1/2 and 1/4, which is 1.5 bits.
    bits = np.array([last["loss"], last["val_loss"], last["ahead_loss"]]) / np.log(2)
    np.testing.assert_allclose(bits, [1, 1, 1.5], atol=0.07)
    for line in lines:
        assert line["ahead_term"] == pytest.approx(WEIGHT * line["ahead_loss"] * (T - 1) / T, rel=1e-5)


def test_the_model_samples_and_exports_without_the_head(run, tmp_path):
    lm = gptjax.load(run[0])
    walk = [LETTERS.index(letter) for letter in "a" + lm.generate("a", max_new_tokens=T - 1, top_k=2, seed=0)]
    assert set(np.diff(walk) % V) == {1, 2}
    gpt2 = (2 * V + T) * D + (12 * D * D + 13 * D) + 2 * D  # The embeddings and one head; a block; the last norm.
    assert lm.parameters == gpt2
    for kind in ("gptjax", "hf"):
        lm.export(tmp_path / kind, format=kind)
        copy = gptjax.load(tmp_path / kind)
        assert copy.parameters == gpt2
        np.testing.assert_allclose(copy.logits([walk]), lm.logits([walk]), atol=1e-5)


@pytest.mark.slow
def test_transformers_and_a_process_without_the_extension_read_the_exports(run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    lm, tokens = gptjax.load(run[0]), [[0, 1, 3, 5, 6]]
    lm.export(tmp_path / "hf", format="hf")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(loading.values())
    np.testing.assert_allclose(model(torch.tensor(tokens)).logits.detach(), lm.logits(tokens), atol=1e-4)
    lm.export(tmp_path / "ours")
    code = "import gptjax, sys; print(gptjax.load(sys.argv[1]).generate('a', 8, temperature=0.0))"
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "ours"], capture_output=True, text=True)
    assert done.stdout.strip() == lm.generate("a", 8, temperature=0.0), done.stderr


@pytest.mark.slow
def test_microbatches_do_not_change_the_step(study, tmp_path):
    random = np.random.default_rng(0)
    records = [{key: LETTERS[: random.integers(1, 8)] * 2 for key in ("prompt", "text")} for _ in range(300)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = {"data.source": str(tmp_path / "pairs.jsonl"), "data.prompt_field": "prompt", "data.text_field": "text"}
    settings |= {"train.steps": 3, "train.log_every": 1}
    whole, parts = (train(tmp_path / str(n), settings | {"train.microbatch_size": n}) for n in (32, 1))
    for key in ("loss", "ahead_term", "grad_norm"):
        np.testing.assert_allclose([line[key] for line in parts], [line[key] for line in whole], rtol=1e-4)


@pytest.mark.slow
def test_the_quick_study(tmp_path, data_file):
    for name in ("wikitext2_valid.txt", "wikitext2_test.txt"):
        data_file(name)
    command = [sys.executable, "-m", "experiments.two_ahead", "--quick", f"--workdir={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| --- |" in done.stdout and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((tmp_path / "results.json").read_text())
    one, two = results["models"].values()
    assert one["curves"]["loss"][0] == pytest.approx(two["curves"]["loss"][0], rel=1e-6)  # The twins start alike.
    assert two["curves"]["loss"][-1] < two["curves"]["ahead_loss"][-1] < np.log(512) - 1
    assert all(outcome.startswith(f"{one['parameters']:,} parameters") for outcome in results["exports"].values())

"""The mixture of experts: its layer against NumPy, its load, its cache, and its losses on 8 devices."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import gptjax

pytestmark = pytest.mark.one_version

ROOT = Path(__file__).parents[2]
N, T, BALANCE = 4, 16, 0.5
TEXT = "sphinx of quartz"  # As long as a row, so that each row is a rotation of it.


@pytest.fixture(scope="module")
def study():
    importlib.reload(importlib.import_module("experiments.experts.extension"))
    return importlib.import_module("experiments.experts.__main__")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT * 300)
    return str(path)


def config(text, settings):
    return gptjax.load_config(f"{ROOT}/experiments/experts/config.py:quick", {"data.source": text} | settings)


@pytest.fixture(scope="module")
def run(study, text, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    settings = {"model.experts": N, "model.balance": BALANCE, "model.init_std": 0.3, "optimizer.learning_rate": 0.02}
    gptjax.train(config(text, settings | {"train.scan_layers": True}), workdir)
    return workdir


class Recorder:
    """A layer with weights that the test knows."""

    def __init__(self, top_k):
        self.config = type("Config", (), dict(experts=N, top_k=top_k, balance=BALANCE, d_model=6, mlp_width=5))
        self.random, self.weights, self.figures = np.random.default_rng(0), {}, {}
        self.log = self.add_loss = self.figures.__setitem__

    def weight(self, name, shape, *_):
        return self.weights.setdefault(name, self.random.normal(size=shape).astype(np.float32))

    def linear(self, name, x, width, _):
        return x @ self.weight(name, (x.shape[-1], width))

    def shard(self, x, *_):
        return x


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_layer_equals_one_that_computes_only_the_chosen_experts(study, top_k):
    layer, x = Recorder(top_k), np.random.default_rng(1).normal(size=(3, 7, 6)).astype(np.float32)
    y, figures = jax.jit(lambda x: (study.extension.experts(layer, x), layer.figures))(x)
    router, up, down = (layer.weights[name] for name in ("router", "up", "down"))
    chances = np.exp(x @ router) / np.exp(x @ router).sum(-1, keepdims=True)
    expected, counts = np.zeros_like(x), np.zeros((3, N))
    for row, place in np.ndindex(3, 7):
        chosen = np.argsort(chances[row, place])[-top_k:]
        counts[row, chosen] += 1
        for expert in chosen:
            h = x[row, place] @ up[expert]
            gelu = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
            gate = chances[row, place, expert] / (chances[row, place, chosen].sum() if top_k > 1 else 1)
            expected[row, place] += gate * gelu @ down[expert]
    np.testing.assert_allclose(y, expected, atol=1e-4)
    np.testing.assert_allclose([figures[f"load_{n}"] for n in range(N)], counts.sum(0) / counts.sum(), atol=1e-6)
    by_row = [N * counts[row] / counts[row].sum() @ chances[row].mean(0) for row in range(3)]
    assert figures["balance_loss"] == pytest.approx(BALANCE * np.mean(by_row), rel=1e-5)


@pytest.mark.parametrize("top_k", [0, N + 1])
def test_an_impossible_choice_is_refused(study, top_k):
    with pytest.raises(gptjax.Error, match="between 1 and"):
        study.extension.experts(Recorder(top_k), np.zeros((1, 1, 6)))


def test_each_layers_load_is_logged_and_evens_out(study, run):
    lines = study.metrics(run)
    loads = study.loads(lines, N)
    assert loads.shape == (len(lines), 2, N)
    np.testing.assert_allclose(loads.sum(axis=2), 1, atol=1e-6)
    assert np.abs(loads[-1] - 1 / N).max() < 0.07 < np.abs(loads[0] - 1 / N).max()
    assert lines[-1]["balance_loss"] == pytest.approx(2 * BALANCE, rel=0.03)  # Each even layer adds BALANCE.


def test_cached_decoding_equals_logits(study, run):
    assert study.decode_twice(gptjax.load(run), TEXT[:3], T) == {"cached": TEXT[3:], "logits": TEXT[3:]}


@pytest.mark.slow
def test_eight_devices_give_the_losses_of_one(study, tmp_path):
    (tmp_path / "text.txt").write_text("".join(np.random.default_rng(0).choice(list(TEXT), 5000)))
    settings = {"data.source": str(tmp_path / "text.txt"), "model.balance": BALANCE}
    one, eight = (study.train_on(n, "quick", settings, tmp_path / str(n)) for n in (1, 8))
    (start,) = json.loads((tmp_path / "8/run.json").read_text())["starts"]
    assert start["mesh"] == {"data": 2, "fsdp": 2, "tensor": 2} and len(eight) == 5
    for key in ("loss", "balance_loss", "grad_norm"):
        np.testing.assert_allclose([line[key] for line in eight], [line[key] for line in one], rtol=1e-4)
    np.testing.assert_allclose(study.loads(eight, 8), study.loads(one, 8), atol=2 / 512)  # A near tie may flip.


@pytest.mark.slow
def test_the_quick_study(tmp_path, data_file):
    data_file("tiny_shakespeare.txt")
    command = [sys.executable, "-m", "experiments.experts", "--quick", f"--workdir={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Cached decoding equals" in done.stdout and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    dense, balanced, unbalanced = json.loads((tmp_path / "results.json").read_text())["models"].values()
    assert balanced["parameters"] - dense["parameters"] == 2 * ((8 - 2) * 2 * 16 * 16 + 16 * 8)  # Idle experts, router.
    assert np.std(balanced["loads_RSLN"][0][-1]) < 0.7 * np.std(unbalanced["loads_RSLN"][0][-1])
    assert max(model["val_losses"][0] for model in (dense, balanced, unbalanced)) < np.log(65) - 1

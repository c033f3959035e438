"""`modern:DEPTH` and `portable:DEPTH`, against nanochat's published rules."""

from dataclasses import replace

import pytest

import gptjax
from gptjax.config import Config, build, resolve
from gptjax.config.recipe import DEPTHS
from gptjax.main import main
from gptjax.storage.gguf.config import architecture_of
from gptjax.storage.hf.config import to_hf

pytestmark = pytest.mark.one_version


@pytest.mark.parametrize("depth", [12, 20, 26])
def test_large_depths_follow_nanochat(depth):
    config = gptjax.load_config(f"modern:{depth}")
    width, batch = 64 * depth, config.train.batch_size * config.model.context_length
    tokens, at_12 = (12 * (12 * d * (64 * d) ** 2 + 32_000 * 64 * d) for d in (depth, 12))
    assert (config.model.num_layers, config.model.d_model, config.model.num_heads) == (depth, width, width // 128)
    assert config.train.steps * batch == pytest.approx(tokens, rel=0.001)
    assert 2**-0.5 < batch / (2**19 * (tokens / at_12) ** 0.383) < 2**0.5
    muons_step = config.optimizer.learning_rate * config.optimizer.muon_rms * width**0.5
    assert muons_step == pytest.approx(0.02 * (batch / 2**19) ** 0.5, rel=0.03)


def test_a_billion_parameters_fit_a_pod():
    plan = gptjax.plan(gptjax.load_config("modern:26"), "v5e-64")
    assert plan.parameters == pytest.approx(1e9, rel=0.05) and plan.fits and plan.epochs < 1.5


def test_every_depth_is_a_valid_config_and_portable_exports():
    for depth in DEPTHS:
        modern, portable = (resolve(build(Config, gptjax.load_config(f"{n}:{depth}"))) for n in ("modern", "portable"))
        assert modern.train == portable.train and modern.model.convolution
        model = replace(portable.model, vocab_size=portable.data.vocab_size)
        assert to_hf(model, None, 1)["model_type"] == "nanochat" and architecture_of(model) == "qwen3"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=modern:1"], "from 2 to 64, as in modern:4"),
        (["--config=modern:big"], "from 2 to 64, as in modern:4"),
        (["--config=modern"], "given --minutes. Give that, or a number, or a config with a depth"),
        (["prepare", "--config=portable"], "given --minutes"),
        (["plan", "--config=modern"], "given --minutes"),
    ],
)
def test_a_config_needs_a_depth_or_minutes(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())

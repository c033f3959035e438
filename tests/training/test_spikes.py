"""`train.skip_spikes`: the rule on made-up series, and runs that meet junk."""

import jax
import numpy as np
import pytest
from runs import metrics, write_corpus

import gptjax
from gptjax.config import TrainConfig
from gptjax.data import TrainLoader
from gptjax.storage.run.workdir import Workdir
from gptjax.training.spikes import judge, nothing_recent

pytestmark = pytest.mark.one_version
STEPS = 200


@jax.jit
def verdicts(losses, norms):
    train = TrainConfig(skip_spikes=6.0)
    return jax.lax.scan(lambda recent, new: judge(train, recent, *new)[::-1], nothing_recent(train), (losses, norms))[1]


def healthy():
    rng = np.random.default_rng(0)
    return 2 + 2 * np.exp(-np.arange(STEPS) / 20) + rng.normal(0, 0.05, STEPS), rng.lognormal(0, 0.2, STEPS)


@pytest.mark.parametrize(
    ("at", "loss_factor", "norm_factor", "skipped"),
    [
        ([], 1, 1, []),
        ([60, 62, 150], 2, 1, [60, 62, 150]),
        ([60], 1, 10, [60]),
        ([60], 0.5, 0.1, []),
        ([5], 2, 10, []),  # Too few to compare with.
        ([0, 5, 60], np.nan, 1, [0, 5, 60]),
        ([60], 1, np.inf, [60]),
        (range(100, 118), 1.4, 1, range(100, 118)),
        (range(100, STEPS), 2, 1, range(100, 120)),  # The run has changed.
        (range(100, 121), np.nan, 1, range(100, 120)),
    ],
)
def test_what_is_skipped(at, loss_factor, norm_factor, skipped):
    losses, norms = healthy()
    losses[list(at)] *= loss_factor
    norms[list(at)] *= norm_factor
    assert np.flatnonzero(verdicts(losses, norms)).tolist() == list(skipped)


@pytest.mark.parametrize("level", [0.0, 3.0])
def test_the_least_change_of_a_constant_is_no_spike(level):
    values = np.full(STEPS, level)
    values[50], values[100] = level * 1.01, level + 1
    assert np.flatnonzero(verdicts(values, values)).tolist() == [100]


def test_what_becomes_common_is_no_spike():
    losses, norms = healthy()
    losses[60::2] += 1.5
    skipped = np.flatnonzero(verdicts(losses, norms))
    assert skipped[0] == 60 and skipped[-1] < 130


@pytest.fixture
def junk(monkeypatch):
    """Factors for the targets' weights by step. One below 0 stands for targets that no text has."""
    factors, batches = {}, TrainLoader.batches

    def spoiled(loader, first, rows):
        for step, batch in enumerate(batches(loader, first, rows), first):
            factor = factors.get(step, 1)
            targets_BT = np.full_like(batch.targets_BT, factor < 0) if factor < 0 else batch.targets_BT
            yield batch._replace(targets_BT=targets_BT, weights_BT=batch.weights_BT * np.float32(abs(factor)))

    monkeypatch.setattr(TrainLoader, "batches", spoiled)
    return factors


def learned(workdir, step):
    config = Workdir(workdir).read_config()
    state = Workdir(workdir).checkpoints.restore(step, gptjax.Trainer(config).abstract_state)
    return [np.array(x).tobytes() for x in jax.tree.leaves((state.params, state.optimizer))]


@pytest.mark.slow
def test_junk_is_skipped_and_logged_and_alike_after_a_resume(train, unbroken, junk, tmp_path):
    junk |= {15: -1, 16: np.nan, 17: 0, 18: -1}
    train(tmp_path / "whole", train__skip_spikes=6)
    whole = metrics(tmp_path / "whole")
    assert [line["loss"] for line in whole[:14]] == [line["loss"] for line in metrics(unbroken)[:14]]
    assert {line["step"]: line["skipped"] for line in whole if "skipped" in line} == {15: True, 16: True, 18: True}
    assert (whole[15]["loss"], whole[15]["grad_norm"]) == (None, None)

    kept = []
    for stop in (14, 16, 18, 20):
        result = train(tmp_path / "parts", train__skip_spikes=6, train__log_every=10, train__stop_after=stop)
        assert result.loss == whole[stop - 1]["loss"]
        kept.append(learned(tmp_path / "parts", stop))
    assert kept[0] == kept[1] == kept[2] != kept[3] == learned(tmp_path / "whole", 20)
    parts = [(line["step"], line["loss"]) for line in metrics(tmp_path / "parts")]
    assert parts == [(step, whole[step - 1]["loss"]) for step in (1, 10, 15, 16, 18, 20)]


@pytest.mark.slow
def test_a_run_that_is_never_finite_again_diverges(train, junk, tmp_path):
    junk |= dict.fromkeys(range(3, 21), np.nan)
    with pytest.raises(gptjax.Diverged, match="loss is nan at step 13"):
        train(tmp_path, train__skip_spikes=6, train__checkpoint_every=2, train__keep_checkpoints=1, train__eval_every=0)
    assert Workdir(tmp_path).checkpoints.steps()[0] == 2  # The last that is known to be sound.


@pytest.mark.slow
def test_a_branch_judges_by_its_trunks_steps_unless_its_batches_are_of_another_kind(train, junk, tmp_path):
    junk[15] = -1
    train(tmp_path / "trunk", train__keep_every=14)
    train(tmp_path / "whole", train__skip_spikes=6, train__keep_every=14)
    train(tmp_path / "branch", train__skip_spikes=6, train__branch_from=f"{tmp_path / 'trunk'}@14")
    assert metrics(tmp_path / "branch")[0]["skipped"]
    assert learned(tmp_path / "branch", 20) == learned(tmp_path / "whole", 20)
    text = str(write_corpus(tmp_path / "other.txt", seed=1))
    train(tmp_path / "other", train__skip_spikes=6, train__branch_from=f"{tmp_path / 'whole'}@14", data__source=text)
    assert not any("skipped" in line for line in metrics(tmp_path / "other"))

"""What is said of logs whose story is known, and what is not said of sound ones."""

import math

import numpy as np
import pytest

from gptjax.config import Config, flatten
from gptjax.run.warnings import USUAL, divergence, find_warnings

pytestmark = pytest.mark.one_version

STEPS = 1000
RECORD = {"data": {"vocab_size": 100, "train_tokens": 10**9, "val_tokens": 1000}}


def sound(noise=0.05):
    """From guessing down to 2."""
    jitter = np.random.default_rng(0).normal(0, noise, STEPS)
    return [{"step": n + 1, "loss": 2 + 2.6 * math.exp(-n / 40) + float(jitter[n])} for n in range(STEPS)]


def settings(**changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return flatten(Config()) | {"train.steps": STEPS, "train.sequence_length": 100} | changes


def warnings(lines, record=(), **changes):
    return find_warnings(settings(**changes), RECORD | dict(record), lines)


def told(*arguments, **changes):
    return [(warning.kind, warning.step) for warning in warnings(*arguments, **changes)]


def with_figure(name, by_step):
    return [line | ({name: by_step[line["step"]]} if line["step"] in by_step else {}) for line in sound()]


@pytest.mark.parametrize("every", [1, 7, 100])
def test_sound_runs_are_left_in_peace(every):
    assert not told(sound()[::every])
    assert not told(sound(noise=1.0)[::every], train__batch_size=1)
    mixed = [line | {"loss": line["loss"] + 3 * (line["step"] % 3 == 0)} for line in sound()]
    assert not told(mixed[::every], train__batch_size=1)


def test_a_spike_is_told_once_with_its_step_and_a_setting():
    (warning,) = warnings(with_figure("loss", {400: 5.0, 401: 4.0, 402: 3.0}))
    assert (warning.kind, warning.step) == ("spike", 400)
    assert all(word in warning.text for word in ("step 400", "to 5.", "--step=400", "train.skip_spikes"))


def test_of_many_spikes_only_the_first_the_tenth_and_a_far_worse_one_are_told():
    lines = with_figure("loss", dict.fromkeys(range(300, 1000, 50), 6.0) | {900: 30.0})
    assert told(lines) == [("spike", step) for step in (300, 350, 400, 750, 900)]


def test_spikes_that_were_logged_between_lines_are_no_blow_up():
    between = [{"step": step, "loss": 12.0, USUAL: 2.0} for step in range(510, 600, 10)]
    lines = sorted(sound()[99::100] + between, key=lambda line: line["step"])
    assert told(lines) == [("spike", 510), ("spike", 520), ("spike", 530)]


@pytest.mark.parametrize(
    ("every", "height", "began"), [(1, 3.2, 601), (1, 40.0, 601), (10, 3.2, 601), (150, 40.0, 601)]
)
def test_a_loss_that_stays_high_has_blown_up(every, height, began):
    found = warnings(with_figure("loss", dict.fromkeys(range(601, STEPS + 1), height))[::every])
    assert [(each.kind, each.step) for each in found if each.kind != "spike"] == [("blow_up", began)]
    assert len(found) <= 2
    assert "optimizer.learning_rate" in found[-1].text


def test_a_loss_that_is_not_finite_is_told_from_the_record():
    assert told(sound()[:50], {"diverged": "The run diverged: loss is nan at step 51."}) == [("blow_up", 51)]


def test_a_branch_is_judged_by_guessing_since_its_first_line_may_be_too_late():
    lines, record = (
        [{"step": 950, "loss": 30.0}, {"step": 1000, "loss": 30.0, "val_loss": 30.0}],
        {"branch": {"step": 900}},
    )
    assert not divergence(settings(), RECORD, lines)
    assert "where guessing gives 4.61" in divergence(settings(), RECORD | record, lines)
    assert told(lines, record) == [("blow_up", 950)]


def test_validation_must_stay_up_to_count():
    curve = {100: 3.0, 200: 2.5, 300: 2.7, 400: 2.4, 500: 2.5, 600: 2.6, 700: 2.7, 1000: 3.0}
    (warning,) = warnings(with_figure("val_loss", curve))
    assert (warning.kind, warning.step) == ("validation", 400)
    assert "2.4 there to 2.6 at step 600" in warning.text


@pytest.mark.parametrize(("epochs", "advice"), [(4, "is overfitting"), (2, "lower optimizer.learning_rate")])
def test_only_text_that_was_seen_twice_is_said_to_be_overfitted(epochs, advice):
    (warning,) = warnings(with_figure("val_loss", {100: 2.5, 200: 2.6, 300: 2.7}), {"epochs": epochs})
    assert advice in warning.text


def test_the_last_validation_counts_only_if_it_scores_the_same_text():
    lines = with_figure("val_loss", {250: 2.5, 500: 2.2, 1000: 2.6})
    assert told(lines) == [("validation", 500)]
    assert not told(lines, train__eval_tokens=256)


def test_attention_logits_are_told_by_layer_once_they_are_high_and_still_grow():
    def logits(of_step, **changes):
        layers = {step: {"attention_logit_max": [5.0, None, of_step(step)]} for step in range(100, 1001, 100)}
        return warnings(with_figure("layers", layers), **changes)

    (warning,) = logits(lambda step: step * 0.3)
    assert (warning.kind, warning.step) == ("attention", 400)
    assert all(word in warning.text for word in ("layer 2", "120 at step 400", "60.0 at step 200", "model.qk_norm"))
    assert not logits(lambda step: step * 0.05)
    assert not logits(lambda step: 5000 + step, train__init_from="a model")
    assert [each.step for each in logits(lambda step: 5000.0)] == [100]


def test_epochs_are_counted_from_the_record_or_from_the_data():
    assert not told(sound(), {"epochs": 4.5})
    assert told(sound()[::100], {"epochs": 20}) == [("epochs", 250)]
    assert told(sound(), {"data": RECORD["data"] | {"train_tokens": 16 * 100 * 64}}) == [("epochs", 320)]
    assert told(sound()[500:], {"epochs": 20, "branch": {"step": 500, "first_data": False}}) == [("epochs", 750)]


def test_skipped_updates_are_counted():
    lines = with_figure("skipped", dict.fromkeys(range(300, 600, 10), True))
    lines[299]["loss"] = None
    assert told(lines) == [("skipped", step) for step in (300, 310, 320, 390)]


def test_figures_of_an_extension_are_not_taken_for_ours():
    assert not told([line | {"layers": [1e6, 1e7], "skipped": 1.0} for line in sound()])

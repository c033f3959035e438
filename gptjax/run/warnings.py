"""Says in words what has gone wrong with a run, from its log alone.

A warning rests only on the lines up to the one that raises it. So a run that is under way, the same run resumed, and
a later look at its folder all give the same ones.
"""

import bisect
import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Line = dict[str, Any]

BLOWN_UP = 2  # A run that ends at this many times the loss of guessing has diverged, even without a NaN.
USUAL = "loss_before_spike"  # In the line of a step whose loss spiked: what the steps before it had.
# Up to about four epochs, repeated text is nearly as good as new (Muennighoff et al., 2023).
MANY_EPOCHS = 5
HIGH_LOGIT = 100  # Runs diverge at about 10,000 (Wortsman et al., 2023), so this leaves time to act.
_SETTLED = 10  # Losses that it takes to know their noise.
_TOLD = 3  # Of each kind. Beyond, only the 10th, the 100th and so on, and any that is far worse.
SLOWER = "a lower optimizer.learning_rate or a longer optimizer.warmup_steps"


@dataclasses.dataclass(frozen=True)
class RunWarning:
    kind: str
    """blow_up, spike, skipped, validation, attention or epochs."""
    step: int
    text: str


@dataclasses.dataclass
class Recent:
    """The level of the latest losses, and their noise, which is taken between neighbours so that a fall adds little."""

    count: int = 0
    level: float = 0.0
    variance: float = 0.0
    last: float = 0.0

    def add(self, loss: float, batch_size: int) -> float | None:
        """Returns the level before it, if this loss is a spike."""
        deviations = 6 + 4 / batch_size  # One odd document can be all of a small batch.
        usual, bar = self.level, self.level + max(deviations * self.variance**0.5, 0.05 * abs(self.level), 0.25)
        if spike := self.count >= _SETTLED and loss > bar:
            loss = bar  # Else it would hide the next.
        if self.count:
            self.variance += ((loss - self.last) ** 2 / 2 - self.variance) / min(self.count, 50)
        self.count, self.last = self.count + 1, loss
        self.level += (loss - self.level) / min(self.count, 10)
        return usual if spike else None


def find_warnings(settings: dict[str, Any], record: dict[str, Any], lines: Iterable[Line]) -> list[RunWarning]:
    """From a run's settings by dotted key, its `run.json` and its lines of metrics, in the order that they arose."""
    watcher = Watcher(settings, record)
    for line in lines:
        watcher.read(line)
    if (finding := record.get("diverged")) and (step := re.search(r"at step (\d+)", str(finding))):
        return [*watcher.found, RunWarning("blow_up", int(step[1]), f"{finding} Try {SLOWER}.")]
    return watcher.found


def divergence(settings: dict[str, Any], record: dict[str, Any], lines: Sequence[Line]) -> str | None:
    """What is wrong with a run that reached its last step with a finite loss, if that is far worse than guessing."""
    if not lines or lines[-1]["step"] != settings["train.steps"] or (loss := _figure(lines[-1], "val_loss")) is None:
        return None
    guessing = math.log(record["data"]["vocab_size"])
    if "branch" in record:  # Its first line may come after the harm.
        rise, first = f"to {loss:.3g}, where guessing gives {guessing:.3g}", guessing
    else:
        first = next((found for line in lines if (found := _figure(line, "loss")) is not None), guessing)
        rise = f"from {first:.3g} to {loss:.3g}"
    return f"The run diverged: its loss rose {rise}." if loss > BLOWN_UP * max(first, guessing) else None


class Watcher:
    """Reads a log line by line, at a cost that does not grow with its length."""

    def __init__(self, settings: dict[str, Any], record: dict[str, Any]) -> None:
        self.found: list[RunWarning] = []
        self._settings, self._record, self._recent = settings, record, Recent()
        self._counts: collections.Counter[str] = collections.Counter()
        self._step = 0  # Of the last line.
        self._first: Line = {}  # With a loss.
        self._start = math.log(record["data"].get("vocab_size") or 1)  # The loss of an untrained model.
        self._low, self._bar = math.inf, math.inf  # The lowest level of the loss, and what lies far above that.
        self._high: list[tuple[int, float]] = []  # The steps and losses above it, since the last that was not.
        self._blown, self._last_spike, self._worst_rise = False, -math.inf, 0.0
        self._best: tuple[float, int, float] = (math.inf, 0, 0.0)  # The validation loss, its step, the training loss.
        self._worse, self._turned = 0, 0  # Validations in a row above the best, and the last best that was told.
        self._logits: list[tuple[int, list[float]]] = []
        # The first release kept no count of epochs. For a mixture, the one from its tokens is too low.
        tokens, known = settings["train.batch_size"] * settings["train.sequence_length"], record.get("epochs", 0)
        self._epochs_a_step = known / settings["train.steps"] or tokens / (
            record["data"].get("train_tokens") or math.inf
        )

    def read(self, line: Line) -> list[RunWarning]:
        """The warnings that this line adds."""
        checks = (self._loss, self._validation, self._attention, self._epochs)
        new = [warning for check in checks for warning in check(line["step"], line)]
        self.found += new
        return new

    def _count(self, kind: str) -> bool:
        """Whether one more of this kind is to be told."""
        self._counts[kind] += 1
        return self._counts[kind] <= _TOLD or str(self._counts[kind]).rstrip("0") == "1"

    def _loss(self, step: int, line: Line) -> Iterator[RunWarning]:
        loss, usual, skipped = _figure(line, "loss"), _figure(line, USUAL), line.get("skipped") is True
        # A line that is there for its spike says nothing of the steps around it.
        typical, self._step = (usual is None and not skipped) or step == self._step + 1, step
        if loss is not None and typical:
            yield from self._blow_up(step, line, loss)
            by_lines = self._recent.add(loss, self._settings["train.batch_size"])
            usual = by_lines if usual is None else usual
        elif loss is not None and usual is not None and usual > self._bar and not self._blown:  # But for their level.
            yield from self._blew_up(step, f"it rose from {self._low:.3g} to {loss:.3g}")
        spiked = "" if usual is None or loss is None else f"from about {usual:.3g} to {loss:.3g}"
        look = f"With --step={step}, `gptjax inspect` shows that batch."
        if skipped:
            if self._count("skipped"):
                cause = f"The loss spiked {spiked}" if spiked else "The loss or the gradient norm was out of line"
                count = self._counts["skipped"]
                tally = f" That makes {count:,} skipped." * (count > 1)
                advice = "If it is sound, try a higher train.skip_spikes or a lower optimizer.learning_rate."
                text = f"{cause} at step {step:,}, so its update was skipped.{tally} {look} {advice}"
                yield RunWarning("skipped", step, text)
        elif loss is not None and usual is not None and not self._blown and len(self._high) < 3:
            since = min(step - 2, self._high[0][0] if self._high and typical else step)
            worst, follows = loss - usual > 2 * self._worst_rise, self._last_spike >= since
            self._last_spike = step
            if not follows and (self._count("spike") or worst):
                self._worst_rise, count = max(self._worst_rise, loss - usual), self._counts["spike"]
                tally = f" That makes {count:,} spikes, and few of the next will be told." * (count >= _TOLD)
                skip = "a lower train.skip_spikes" if self._settings.get("train.skip_spikes") else "train.skip_spikes=6"
                advice = f"Try {skip} if its text is at fault, or else a lower optimizer.learning_rate."
                yield RunWarning("spike", step, f"The loss spiked at step {step:,}, {spiked}.{tally} {look} {advice}")

    def _blow_up(self, step: int, line: Line, loss: float) -> Iterator[RunWarning]:
        def far_above(level: float, noise: float = 0.0) -> float:
            return level + max(0.5, 0.25 * abs(level), 3 * noise)

        recent = self._recent
        if not self._first:
            self._first, self._low = line, self._start
            if "branch" not in self._record:
                self._start, self._low = max(self._start, loss), loss
            self._bar = far_above(self._start)
        if recent.count >= _SETTLED and (bar := far_above(recent.level, recent.variance**0.5)) < self._bar:
            self._low, self._bar = recent.level, bar
        if loss <= self._bar:
            self._high, self._blown = [], self._blown and recent.level > self._bar
        elif not self._blown:
            self._high.append((step, loss))
            began, latest = self._high[0][0], [each for _, each in self._high[-3:]]
            lasting, wild = step - began >= 20, min(latest) > BLOWN_UP * self._start
            if (wild and (lasting or len(latest) == 3)) or (lasting and len(self._high) >= 5):
                yield from self._blew_up(step, f"it rose from {self._low:.3g} to {loss:.3g}")

    def _blew_up(self, step: int, how: str) -> Iterator[RunWarning]:
        self._blown, began = True, self._high[0][0] if self._high else step
        how += f" by step {step:,}" * (began < step)
        if self._count("blow_up"):
            advice = f"Try {SLOWER}; train.branch_from goes on from an earlier checkpoint."
            yield RunWarning("blow_up", began, f"The loss blew up at step {began:,}: {how}. {advice}")

    def _validation(self, step: int, line: Line) -> Iterator[RunWarning]:
        if (loss := _figure(line, "val_loss")) is None or self._blown:
            return
        settings, (best, best_step, trained) = self._settings, self._best
        if not self._turned and divergence(settings, self._record, [self._first, line]):  # Too few lines showed it.
            yield from self._blew_up(step, f"validation ends at {loss:.3g}")
            return
        last = step in (settings["train.steps"], *(each.get("from") for each in self._record.get("raised", ())))
        most = min(self._record["data"].get("val_tokens", math.inf) - 1, settings["train.final_eval_tokens"])
        if last and most > settings["train.eval_tokens"] and not self._worse:
            return  # It scores more text, so it only confirms.
        if loss < best:
            self._best = (loss, step, self._recent.level)
        self._worse = self._worse + 1 if loss > best + max(0.03, 0.02 * best) else 0
        turned = self._worse == 2 or (last and loss > best + max(0.1, 0.05 * best))
        if turned and self._turned != best_step and self._count("validation"):
            self._turned = best_step
            advice = (
                "The training loss still falls, so the model is overfitting. Try fewer train.steps, more text or a "
                "higher model.dropout."
                if self._recent.level < trained and self._epochs_a_step * step > 1
                else "That does not look like overfitting. Try a lower optimizer.learning_rate."
            )
            rise = f"from {best:.4g} there to {loss:.4g} at step {step:,}"
            text = f"The validation loss turned upwards after step {best_step:,}: {rise}. {advice}"
            yield RunWarning("validation", best_step, text)

    def _attention(self, step: int, line: Line) -> Iterator[RunWarning]:
        layers = line.get("layers")
        values = layers.get("attention_logit_max") if isinstance(layers, dict) else None
        if self._counts["attention"] or not isinstance(values, list):
            return
        now, seen = [value if is_finite(value) else 0.0 for value in values], self._logits
        seen.append((step, now))
        # A sound run's logits level off. A model that was trained elsewhere may bring any with it.
        halfway, earlier = seen[max(0, bisect.bisect(seen, (step // 2 + 1,)) - 1)]
        most = math.inf if self._settings.get("train.init_from") else 10 * HIGH_LOGIT
        pairs = enumerate(zip(now, earlier, strict=False))
        if grown := [(new, layer, old) for layer, (new, old) in pairs if new > max(HIGH_LOGIT, min(1.5 * old, most))]:
            self._count("attention")
            new, layer, old = max(grown)
            since = f", from {old:,.1f} at step {halfway:,}" * (old < new)
            norm = "" if self._settings.get("model.qk_norm") else "model.qk_norm=True, "
            text = (
                f"The attention logits of layer {layer} keep growing: the largest is {new:,.0f} at step {step:,}"
                f"{since}. Try {norm}a lower optimizer.learning_rate or a higher optimizer.weight_decay."
            )
            yield RunWarning("attention", step, text)

    def _epochs(self, step: int, _: Line) -> Iterator[RunWarning]:
        settings, each, steps = self._settings, self._epochs_a_step, self._settings["train.steps"]
        branch = self._record.get("branch", {})
        began = 0 if branch.get("first_data", True) else branch["step"]  # Its trunk read other text.
        if each * (step - began) >= MANY_EPOCHS and not self._counts["epochs"] and self._count("epochs"):
            reached, mixed = min(step, began + math.ceil(MANY_EPOCHS / each)), bool(settings.get("data.mixture"))
            over = f"over {'one of its sources' if mixed else 'its text'}, of {each * (steps - began):,.1f} in all"
            advice = f"Try a shorter run{', other data.weights' * mixed} or more text."
            text = f"By step {reached:,} the run has made {MANY_EPOCHS} epochs {over}, and may memorise it. {advice}"
            yield RunWarning("epochs", reached, text)


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e39  # As a float32 is.


def _figure(line: Line, name: str) -> float | None:
    return line[name] if is_finite(line.get(name)) else None

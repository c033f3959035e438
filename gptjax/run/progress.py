"""Shows how far a run has come, and how long it has to go."""

import contextlib

from gptjax.run.task import Step, Task
from gptjax.run.validation import BY_SOURCE
from gptjax.system import console


class Progress(Task):
    def __init__(self, steps: range, total: int) -> None:
        self._steps, self._total = steps, total

    def running(self) -> contextlib.AbstractContextManager:
        self._bar = console.Progress("train", self._total)
        return self._bar

    def after(self, step: Step) -> None:
        pace, left = step.pace, self._steps[-1] - step.number
        parts = [f"step {step.number:,}/{self._total:,}"]
        without = "skipped" if step.metrics.get("skipped") is True else "no target scored"
        parts.append(without if (loss := step.metrics["loss"]) is None else f"loss {loss:.3f}")
        if validated := "val_loss" in step.measured:
            bits = step.measured.get("val_bpb")
            parts.append(f"val {step.measured['val_loss']:.3f}" + ("" if bits is None else f" ({bits:.3f} bits/byte)"))
            if by_source := step.measured.get(BY_SOURCE):
                parts.append("by source " + " ".join("-" if each is None else f"{each:.3f}" for each in by_source))
        if pace.known:
            parts.append(f"{console.quantity(pace.tokens_per_second)} tokens/s")
        if pace.known and left:
            parts.append(f"{console.duration(left * pace.step_seconds)} left")
        self._bar.update(step.number, "  ".join(parts), keep=validated or step.number == self._steps[0])

"""Fits the scaling law L = E + A / N^alpha + B / D^beta (Hoffmann et al., 2022, approach 3)."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy import optimize

from gptjax.system import console
from gptjax.system.errors import require
from gptjax.system.files import PathLike

NAMES = ("E", "A", "B", "alpha", "beta")
DELTA = 1e-3  # Where the Huber loss turns from square to linear, in log loss.
MOST_RESAMPLES = 100_000
MOST_FLOPS = 1e40
_STEEPEST = 4.0  # An exponent this high only fits the smallest run.
_DISTINCT = 0.05  # In logs: sizes that are closer than this count as one.


@dataclasses.dataclass(frozen=True, repr=False)
class ScalingLaw:
    E: float
    A: float
    B: float
    alpha: float
    beta: float
    intervals: dict[str, tuple[float, float]]
    """The middle 95% of the bootstrap's fits."""
    error: float
    """The root mean square of the residuals in log loss."""
    budget: dict[str, Any] | None
    points: np.ndarray
    """A row of parameters, tokens and loss for each point that was fitted."""
    resamples: np.ndarray
    """A row of E, A, B, alpha and beta for each of the bootstrap's fits."""

    def predict(self, parameters: Any, tokens: Any) -> Any:
        return _loss([getattr(self, name) for name in NAMES], parameters, tokens)

    def interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        """Of the law's value there. A single run also varies with its seed."""
        return _middle(_loss(self.resamples.T, parameters, tokens))

    def optimum(self, flops: float) -> dict[str, Any]:
        """The parameters and tokens with the lowest loss for a budget of 6 x parameters x tokens FLOPs."""
        _require_budget(flops)
        best = {key: float(value) for key, value in _best([getattr(self, name) for name in NAMES], flops).items()}
        intervals = {key: _middle(values) for key, values in _best(self.resamples.T, flops).items()}
        return {"flops": flops, **best, "intervals": intervals}

    def plot(self, path: PathLike) -> None:
        """Saves the points, the law and its residuals, as .png, .svg or .pdf."""
        from gptjax.research.report.drawing import save  # Matplotlib takes a while to import.
        from gptjax.research.scaling.figure import draw

        save(lambda: draw(self.points, self.predict, self.optimum, self.budget), path)

    def __repr__(self) -> str:
        rows = [[name, *(f"{x:.4g}" for x in (getattr(self, name), *self.intervals[name]))] for name in NAMES]
        lines = [
            f"L = {self.E:.4g} + {self.A:.4g} / N^{self.alpha:.4f} + {self.B:.4g} / D^{self.beta:.4f}",
            f"It fits {len(self.points)} points with an error of {self.error:.2%} (root mean square).\n",
            console.table(["", "fit", "95% from", "to"], rows),
        ]
        if best := self.budget:
            lines.append(f"\nThe best use of {best['flops']:.3g} FLOPs:")
            rows = [
                [key, *(f"{x:.4f}" if key == "loss" else console.quantity(x) for x in (best[key], *ends))]
                for key, ends in best["intervals"].items()
            ]
            lines.append(console.table(["", "best", "95% from", "to"], rows))
        return "\n".join(lines)


def fit(points: np.ndarray, budget: float | None, resamples: int) -> ScalingLaw:
    require(resamples >= 20, f"--resamples={resamples} is too few for an interval. Use 20 or more.")
    require(resamples <= MOST_RESAMPLES, f"--resamples={resamples} is too many. Use {MOST_RESAMPLES:,} or fewer.")
    _require_budget(1 if budget is None else budget)
    logs = np.log(points)
    _require_spread(logs)
    # About the points' centre, the five unknowns are of one scale and nearly independent.
    centre = logs.mean(axis=0)
    x = logs - centre
    exponents, shares = (0.1, 0.3, 0.6, 1.2), (0.2, 0.5, 0.8)
    starts = [
        [*np.log([floor, (1 - floor) * split, (1 - floor) * (1 - split)]), alpha, beta]
        for floor, split, alpha, beta in itertools.product(shares, shares, exponents, exponents)
    ]
    best = _minimize(x, starts)
    for name, scale, exponent, column in (("model size", best[1], best[3], 0), ("tokens", best[2], best[4], 1)):
        require(
            np.ptp(np.exp(scale - exponent * x[:, column])) > DELTA and exponent < _STEEPEST,
            f"In these points the loss does not fall steadily with {name}, so the law does not describe them. "
            "Cover a wider range, and check that each run's learning rate suits it.",
        )

    # Seeds of one setting share its misfit, so they are drawn together.
    settings, rng = np.unique(points[:, :2], axis=0, return_inverse=True)[1].ravel(), np.random.default_rng(0)
    members = [np.flatnonzero(settings == setting) for setting in range(settings.max() + 1)]
    again = []
    for _ in range(resamples):
        rows = np.concatenate([members[i] for i in rng.integers(len(members), size=len(members))])
        again.append(_natural(_minimize(x[rows], [best, starts[rng.integers(len(starts))]]), centre))

    values, spread = _natural(best, centre), np.array(again)
    intervals = {name: _middle(column) for name, column in zip(NAMES, spread.T, strict=True)}
    if loose := [name for name in ("alpha", "beta") if intervals[name][1] > 4 * intervals[name][0]]:
        console.warn(f"these points say little about {' and '.join(loose)}. Cover a wider range, with more runs.")
    error = float(np.sqrt(np.mean((np.log(_loss(values, *points.T[:2])) - logs[:, 2]) ** 2)))
    E, A, B, alpha, beta = values
    law = ScalingLaw(E, A, B, alpha, beta, intervals, error, None, points, spread)
    return law if budget is None else dataclasses.replace(law, budget=law.optimum(budget))


def _require_budget(flops: float) -> None:
    require(1 <= flops <= MOST_FLOPS, f"--budget={flops} should be a number of FLOPs up to {MOST_FLOPS}, such as 1e21.")


def _require_spread(logs: np.ndarray) -> None:
    advice = "Train at least 3 model sizes for at least 3 lengths each."
    pairs = len(np.unique(logs[:, :2].round(3), axis=0))
    require(pairs > 5, f"The law has 5 unknowns, and there are only {pairs} distinct sizes and lengths. {advice}")
    for name, values in (("model sizes", logs[:, 0]), ("token counts", logs[:, 1])):
        count = 1 + int(np.any((values > values.min() + _DISTINCT) & (values < values.max() - _DISTINCT)))
        count += int(np.ptp(values) > _DISTINCT)
        require(count == 3, f"The points have too few {name} to show a curve: {count}. {advice}")
    require(np.ptp(logs[:, 2]) > DELTA, "The losses are all the same, so there is no law to fit. Check that column.")
    off_line = logs[:, 1] - np.polyval(np.polyfit(logs[:, 0], logs[:, 1], 1), logs[:, 0])
    require(
        off_line.std() > _DISTINCT,
        f"In these points the tokens follow from the model size, so the two cannot be told apart. {advice}",
    )


def _minimize(x: np.ndarray, starts: list[Any]) -> np.ndarray:
    n, d, log_loss = np.ascontiguousarray(x.T)

    def huber(p: np.ndarray) -> tuple[float, np.ndarray]:
        floor, size, data = np.exp(p[0]), np.exp(p[1] - p[3] * n), np.exp(p[2] - p[4] * d)
        total = floor + size + data
        residual = (np.log(total) - log_loss) / DELTA
        slope = residual.clip(-1, 1)
        pull = slope / total / DELTA
        size, data = size * pull, data * pull
        return slope @ (residual - slope / 2), np.array(
            [floor * pull.sum(), size.sum(), data.sum(), -size @ n, -data @ d]
        )

    bounds = [(-30, 10)] * 3 + [(1e-3, _STEEPEST)] * 2
    # The valley is long and flat, and the usual tolerance stops far from its bottom.
    options = {"ftol": 1e-13, "gtol": 1e-7, "maxfun": 500}
    fits = (optimize.minimize(huber, p, jac=True, method="L-BFGS-B", bounds=bounds, options=options) for p in starts)
    return min(fits, key=lambda result: result.fun).x


def _natural(p: np.ndarray, centre: np.ndarray) -> list[float]:
    return [*np.exp(p[:3] + centre[2] + [0, p[3] * centre[0], p[4] * centre[1]]).tolist(), *p[3:].tolist()]


def _loss(law: Any, parameters: Any, tokens: Any) -> Any:
    E, A, B, alpha, beta = law
    return E + A / parameters**alpha + B / tokens**beta


def _best(law: Any, flops: float) -> dict[str, Any]:
    _, A, B, alpha, beta = law
    log_size = (np.log(alpha * A / (beta * B)) + beta * np.log(flops / 6)) / (alpha + beta)
    size = np.exp(np.clip(log_size, 0, max(np.log(flops / 6), 0)))  # At least one parameter and one token.
    return {"parameters": size, "tokens": flops / 6 / size, "loss": _loss(law, size, flops / 6 / size)}


def _middle(values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)

"""Fits a scaling law to a small sweep, and tests it on a run with four times the compute of the largest."""

import argparse
from typing import Any

import numpy as np

import gptjax
from experiments import study

HEAD_WIDTH = 16
# Widths and steps, and the width of the held-out run: the one with about twice the parameters of the largest.
FULL = {"widths": (32, 48, 64, 96), "steps": (200, 400, 800, 1600), "held_out": 144}
QUICK = {"widths": (4, 8, 16), "steps": (30, 60, 120), "held_out": 32}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    design = QUICK if args.quick else FULL
    config = study.load_config(args, own=("model.d_model", "model.num_heads", "train.steps"))
    vocab_size = gptjax.prepare(config).vocab_size

    def shape(width: int) -> dict[str, int]:
        return {"model.d_model": width, "model.num_heads": max(1, width // HEAD_WIDTH)}

    def size(width: int) -> int:
        return gptjax.plan(study.load_config(args, shape(width) | {"model.vocab_size": vocab_size}), "h100").parameters

    # Other settings make other runs, which one fit must not mix with these.
    folder = args.workdir / ("_".join(f"{key}={value}" for key, value in args.overrides.items()).replace("/", "_"))
    gptjax.sweep(config, folder / "grid", {"train.steps": design["steps"]}, [shape(w) for w in design["widths"]])
    parameters = size(design["held_out"])
    steps = round(4 * size(design["widths"][-1]) * design["steps"][-1] / parameters)
    tokens = steps * config.train.batch_size * config.model.context_length

    law = gptjax.fit_scaling_law(folder / "grid", 6 * parameters * tokens, resamples=20 if args.quick else 400)
    print(law, end="\n\n", flush=True)  # Before the held-out run exists.
    run = gptjax.train(study.load_config(args, shape(design["held_out"]) | {"train.steps": steps}), folder / "held_out")
    predicted = law.predict(parameters, tokens)
    return {
        "law": {name: getattr(law, name) for name in ("E", "A", "B", "alpha", "beta", "intervals", "error")},
        "points": law.points.tolist(),
        "held_out": [parameters, tokens, run.val_loss],
        "predicted": predicted,
        "interval": law.interval(parameters, tokens),
        "miss": predicted / run.val_loss - 1,
    }


def show(results: dict[str, Any], figure: Any) -> None:
    law, points, (parameters, tokens, loss) = results["law"], np.array(results["points"]), results["held_out"]
    predicted, (low, high) = results["predicted"], results["interval"]
    row = f"{parameters:,}", f"{tokens:,}", f"{predicted:.3f} ({low:.3f} to {high:.3f})", f"{loss:.3f}"
    header = "parameters", "tokens", "predicted loss (95%)", "real loss", "miss"
    study.print_table(header, [[*row, f"{results['miss']:+.2%}"]])

    axes = figure.subplots()

    def draw(size: float, lengths: np.ndarray, **style: Any) -> None:
        D = np.geomspace(lengths.min(), lengths.max(), 30)
        axes.plot(6 * size * D, law["E"] + law["A"] / size ** law["alpha"] + law["B"] / D ** law["beta"], **style)

    sizes = np.unique(points[:, 0])
    for size, colour in zip(sizes, ("#56b4e9", "#009e73", "#cc79a7", study.BLUE), strict=False):
        _, lengths, losses = points[points[:, 0] == size].T
        axes.plot(6 * size * lengths, losses, "o", color=colour, label=f"{size:,.0f} parameters")
        draw(size, lengths, color=colour)
    draw(parameters, np.array([points[:, 1].min(), tokens]), color=study.GREY, linestyle="--")
    flops, bar = 6 * parameters * tokens, [[max(predicted - low, 0)], [max(high - predicted, 0)]]
    axes.errorbar(flops, predicted, bar, color=study.GREY, marker="_", capsize=4, label="predicted, with 95% interval")
    axes.plot(flops, loss, "*", color=study.ORANGE, markersize=12, label=f"held out: {parameters:,} parameters")
    axes.set(xscale="log", xlabel="FLOPs (6 × parameters × tokens); lines are the law", ylabel="Validation loss")
    figure.legend(loc="outside right center", frameon=False)


if __name__ == "__main__":
    study.run(study.flags("scaling_law", __doc__), measure, show)

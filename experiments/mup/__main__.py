"""Checks muP two ways: activations must move alike at every width, and the best learning rate must stay put."""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import gptjax
from experiments import study
from experiments.mup import coordinates

BASE = HEAD = 64  # At this width, muP and the standard model are one and the same.
RULES = {"standard": None, "muP": BASE}
CHECK = {"optimizer.learning_rate": 1e-3, "optimizer.warmup_steps": 0, "optimizer.schedule": "constant"}
CHECKED_STEPS = 3


def shape(rule: str, width: int) -> dict[str, Any]:
    base = RULES[rule] if width != BASE else None  # So both rules share the base's runs.
    return {"model.d_model": width, "model.num_heads": width // HEAD, "model.mup_base_width": base}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    config = study.load_config(args, own=[*shape("muP", BASE), "optimizer.learning_rate", "seed"])
    if args.quick:
        check = coordinate_check(args, ["adamw"], [64, 256])
        losses = sweep(args, config, widths=[128], rates=[2**-8], seeds=[0])
    else:
        check = coordinate_check(args, ["adamw", "muon"], [64, 128, 256, 512])
        losses = sweep(args, config, [64, 128, 256], [2.0**n for n in range(-10, -4)], range(args.seeds))
    return {"coordinates": check, "losses": losses}


def coordinate_check(args: argparse.Namespace, optimizers: Sequence[str], widths: Sequence[int]) -> dict[str, Any]:
    """By optimizer, rule and width. The tokens are random, with Zipf's frequencies so that there is work to do."""
    config = study.load_config(args)
    size, zipf = (CHECKED_STEPS + 1, config.train.batch_size, config.model.context_length + 1), 1 / np.arange(1, 66)
    rows_SBT = np.random.default_rng(0).choice(len(zipf), size, p=zipf / zipf.sum()).astype(np.int32)
    results: dict[str, Any] = {optimizer: {rule: {} for rule in RULES} for optimizer in optimizers}
    for optimizer, rule, width in itertools.product(optimizers, RULES, widths):
        settings = CHECK | shape(rule, width) | {"optimizer.name": optimizer, "model.vocab_size": len(zipf)}
        shared = results[optimizer]["standard"].get(width) if width == BASE else None
        results[optimizer][rule][width] = shared or coordinates.movement(study.load_config(args, settings), rows_SBT)
    return results


def sweep(args: argparse.Namespace, config: Any, widths: Sequence[int], rates: Sequence[float], seeds: Any) -> dict:
    """By rule, width and learning rate: each seed's validation loss, or None where it diverged."""
    shapes = [shape(rule, width) for rule in RULES for width in widths if rule == "standard" or width != BASE]
    grid = {"optimizer.learning_rate": rates, "seed": list(seeds)}
    runs = gptjax.sweep(config, args.workdir / "sweep", grid=grid, runs=shapes)
    if failed := [run for run in runs if run.status not in ("finished", "diverged")]:
        raise gptjax.Error(f"The run in {failed[0].workdir} did not finish. {failed[0].message or ''}")

    def losses(wanted: dict[str, Any]) -> list[float | None]:
        return [run.val_loss for run in runs if wanted.items() <= run.overrides.items()]

    return {
        rule: {w: {r: losses(shape(rule, w) | {"optimizer.learning_rate": r}) for r in rates} for w in widths}
        for rule in RULES
    }


def growth(by_width: dict[int, dict[str, float]], part: str) -> float:
    """The exponent in: movement ∝ width ** exponent."""
    return float(np.polyfit(np.log(list(by_width)), np.log([each[part] for each in by_width.values()]), 1)[0])


def best_rate(rates: Sequence[float], losses: Any) -> float | None:
    """The low point of a parabola through the best rate and its neighbours; None if that rate is the grid's edge."""
    losses = np.nan_to_num(np.array(losses, float), nan=np.inf)
    best = int(losses.argmin())
    if best in (0, len(rates) - 1):
        return None
    near = slice(best - 1, best + 2)
    if not np.isfinite(losses[near]).all():
        return rates[best]
    a, b, _ = np.polyfit(np.log(rates[near]), losses[near], 2)
    return float(np.exp(-b / (2 * a)))


def show(results: dict[str, Any], figure: Any) -> None:
    figure.set_size_inches(8, 5.8)
    top, bottom = figure.subfigures(2)
    show_coordinates(results["coordinates"], top.subplots(1, len(coordinates.PARTS)))
    show_losses(results["losses"], bottom.subplots(1, len(RULES), sharey=True))


def show_coordinates(results: dict[str, Any], panels: Any) -> None:
    rows = []
    for (optimizer, by_rule), style in zip(results.items(), ("o-", "s--"), strict=False):
        for (rule, by_width), colour in zip(by_rule.items(), (study.ORANGE, study.BLUE), strict=True):
            rows.append([optimizer, rule, *(f"{growth(by_width, part):+.2f}" for part in coordinates.PARTS)])
            for axes, part in zip(panels, coordinates.PARTS, strict=True):
                moved = [each[part] for each in by_width.values()]
                axes.loglog(list(by_width), moved, style, color=colour, markersize=4, label=f"{rule}, {optimizer}")
                axes.set_xticks(list(by_width), list(by_width))
                axes.set_xticks([], minor=True)
                axes.set(title=part, xlabel="Width")
    panels[0].set_ylabel(f"RMS change in {CHECKED_STEPS} steps")
    handles = panels[0].get_legend_handles_labels()
    panels[0].figure.legend(*handles, loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    study.print_table(["optimizer", "rule", *coordinates.PARTS], rows)


def show_losses(results: dict[str, Any], panels: Any) -> None:
    def spelled(rate: float | None) -> str:
        return "off the grid" if rate is None else f"{rate:.4f}"

    rows = []
    for axes, (rule, by_width) in zip(panels, results.items(), strict=True):
        for (width, by_rate), colour in zip(by_width.items(), ("#56b4e9", "#009e73", "#000000"), strict=False):
            rates, losses_RS = list(by_rate), np.array(list(by_rate.values()), float)
            mean_R = losses_RS.mean(axis=1)
            best = best_rate(rates, mean_R)
            seeds = ", ".join(spelled(best_rate(rates, losses_R)) for losses_R in losses_RS.T)
            if not rows:
                carried = np.nan_to_num(mean_R, nan=np.inf).argmin()
            rows.append([rule, width, spelled(best), seeds, f"{np.nanmin(mean_R):.3f}", f"{mean_R[carried]:.3f}"])
            axes.semilogx(rates, mean_R, "o-", color=colour, markersize=4, label=f"width {width}", base=2)
            axes.fill_between(rates, losses_RS.min(axis=1), losses_RS.max(axis=1), color=colour, alpha=0.15, lw=0)
            if best:
                axes.axvline(best, color=colour, linestyle=":")
        axes.set(title=rule, xlabel="Learning rate")
    panels[0].set_ylabel("Validation loss")
    panels[-1].legend(frameon=False, fontsize="small")
    study.print_table(["rule", "width", "best rate", "by seed", "best loss", "loss at the narrowest's best"], rows)


if __name__ == "__main__":
    parser = study.flags("mup", __doc__)
    parser.add_argument("--seeds", type=int, default=2, help="runs at each width and rate (default: 2)")
    study.run(parser, measure, show)

"""Groups runs over their seeds, and says how far the groups' differences can be trusted."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from gptjax.research.likeness import caveats, common_metric
from gptjax.research.results import Run, label, shown
from gptjax.run.resume import shapes_learning
from gptjax.system.errors import Error, did_you_mean, require

METRICS = ("val_loss", "val_bpb")
DATA = "data"  # Stands beside the settings, for the fingerprint of the prepared data.
RAISED = "raised"  # And this, for when train.steps was raised: such a run is no seed of an ordinary one.
BRANCHED = "branched"  # And this, for the step at which it left its trunk, which `train.branch_from` may not name.
# Unless they were swept, these are shown only where nothing else tells two groups apart.
_FOLLOWING = (
    *("model.num_kv_heads", "model.head_dim", "model.d_ff", "model.vocab_size", "train.sequence_length"),
    *("optimizer.warmup_steps", "data.max_tokens", DATA, BRANCHED),
)


@dataclasses.dataclass(eq=False)
class Group:
    """Runs that differ only in their seeds."""

    overrides: dict[str, Any]
    runs: list[Run]
    baseline: "Group | None" = None

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def parameters(self) -> int | None:
        return self.recorded("parameters")

    @property
    def tokens(self) -> int:
        return self.runs[0].tokens

    def recorded(self, key: str) -> Any:
        return next((run.record[key] for run in self.runs if key in run.record), None)

    def by_seed(self, metric: str) -> dict[int, float]:
        return {run.settings["seed"]: loss for run in self.runs if (loss := run.final(metric)) is not None}

    def mean(self, metric: str) -> float:
        """Infinite if no run has this figure, so that such a group sorts last."""
        return statistics.fmean(found.values()) if (found := self.by_seed(metric)) else math.inf

    def difference(self, metric: str) -> dict[str, Any]:
        """From the baseline, paired by seed, with Student's 95% interval."""
        from scipy.special import stdtrit

        ours, theirs = self.by_seed(metric), self.baseline.by_seed(metric) if self.baseline else {}
        gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs and self.baseline is not self]
        mean, sem = mean_and_error(gaps)
        half = None if sem is None else float(stdtrit(len(gaps) - 1, 0.975)) * sem
        low, high = (None, None) if mean is None or half is None else (mean - half, mean + half)
        return {"pairs": len(gaps), "difference": mean, "difference_low": low, "difference_high": high}


@dataclasses.dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    keys: list[str]
    """The settings in which the groups differ."""
    metric: str
    """`val_loss`; with more than one tokenizer, `val_bpb`."""
    warnings: list[str]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


def mean_and_error(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The standard error of the mean needs two values."""
    sem = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return statistics.fmean(values) if values else None, sem


def compare(runs: list[Run], baseline: Mapping[str, Any] | None = None) -> Comparison:
    keys = _differing_keys(runs)
    members: dict[str, dict[int, Run]] = collections.defaultdict(dict)
    warnings = []
    for run in sorted(runs, key=lambda run: (run.settings["seed"], run.status != "finished")):
        first = members[repr(_values(run, keys))].setdefault(run.settings["seed"], run)
        if first is not run:  # It would pass for more evidence.
            warnings.append(f"{run.path.name} repeats the settings and seed of {first.path.name}, and is left out.")
    groups = [Group(_values(each[0], keys), each) for each in (list(seeds.values()) for seeds in members.values())]
    groups.sort(key=lambda group: [sort_key(group.overrides.get(key)) for key in keys])
    if baseline:
        _set_baselines(groups, baseline)

    return Comparison(
        groups, keys, common_metric(runs), warnings + caveats(runs) + _mixed_sets(runs) + _mixed_code(runs)
    )


def sort_key(value: Any) -> tuple:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, shown(value))


def _values(run: Run, keys: list[str]) -> dict[str, Any]:
    settings = run.settings | {DATA: run.data["fingerprint"][:8], RAISED: run.raised_at}
    settings[BRANCHED] = f"at step {run.branched_at}" if run.branched_at else None
    if settings["data.mixture"]:
        settings["data.source"] = None  # The mixture takes its place.
    return {key: settings[key] for key in keys if key in settings}


def _differing_keys(runs: list[Run]) -> list[str]:
    """Those that were swept, and any other difference that could change a loss."""

    def count(keys: list[str]) -> int:
        return len({repr(_values(run, keys)) for run in runs})

    keys = [key for key in dict.fromkeys(key for run in runs for key in run.overrides) if key != "seed"]
    one_corpus = count([DATA]) == 1
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        matters = shapes_learning(key) or (key.startswith("data.") and not one_corpus)
        # A key that only some runs have came with an extension.
        values = {repr(run.settings[key]) for run in runs if key in run.settings}
        if matters and len(values) > 1 and key not in ("seed", *keys, *_FOLLOWING):
            keys.append(key)
    for key in _FOLLOWING:
        if count([*keys, key]) > count(keys):
            keys.append(key)
    return keys + [RAISED] * any(run.raised for run in runs)


def _set_baselines(groups: list[Group], wanted: Mapping[str, Any]) -> None:
    """If several groups match, each other group is held against the one that shares the rest of its settings."""
    known = list(dict.fromkeys(key for group in groups for key in group.overrides))
    for key in wanted:
        require(
            key in known,
            f"--baseline names {key}, in which these groups do not differ.{did_you_mean(key, known)} "
            f"They differ in: {', '.join(known) or 'nothing'}.",
        )
    matches = [g for g in groups if all(k in g.overrides and _equal(g.overrides[k], v) for k, v in wanted.items())]
    if not matches:
        there = dict.fromkeys(label({k: g.overrides[k] for k in wanted if k in g.overrides}) for g in groups)
        raise Error(f"No group has {label(dict(wanted))}. Choose a --baseline from: {'; '.join(there)}.")
    for group in groups:
        alike = [
            match
            for match in matches
            if all(key in wanted or group.overrides.get(key, value) == value for key, value in match.overrides.items())
        ]
        choices = matches if len(matches) == 1 else alike
        group.baseline = group if group in matches else choices[0] if len(choices) == 1 else None
    require(
        len(matches) == len(groups) or any(group.baseline for group in groups if group not in matches),
        f"{len(matches)} groups have {label(dict(wanted))}, and no other shares the rest of their settings. "
        f"Repeat --baseline to name one, by: {', '.join(known)}.",
    )


def _equal(stored: Any, asked: Any) -> bool:
    """`asked` may be a flag's text."""
    if isinstance(stored, str):
        return stored == asked
    try:
        return float(stored) == float(asked)
    except (TypeError, ValueError, OverflowError):
        return shown(stored).lower().replace(" ", "") == shown(asked).lower().replace(" ", "")


def _mixed_sets(runs: list[Run]) -> list[str]:
    sources = collections.defaultdict(set)
    for name, _, source in (entry.partition("=") for run in runs for entry in run.settings["data.val_sets"]):
        sources[name.strip()].add(source)
    mixed = ", ".join(name for name, found in sources.items() if len(found) > 1)
    return [
        f"the runs' data.val_sets give one name to different sources, whose losses may not compare: {mixed}."
    ] * bool(mixed)


def code_name(code: dict[str, Any]) -> str:
    commit = f"commit {code['commit'][:10]}{', modified' * code['modified']}, " if code["commit"] else ""
    files = [f" + {PurePath(path).name} {digest[:8]}" for path, digest in sorted(code["extensions"].items())]
    return f"{commit}source {code['source'][:8]}{''.join(files)}"


def codes(run: Run) -> dict[tuple, str]:
    """The name of each code that has trained the run, by its content: a commit that changes only docs is the same."""
    found = [start["code"] for start in run.starts if "code" in start]
    return {(code["source"], *sorted(code["extensions"].values())): code_name(code) for code in found}


def _mixed_code(runs: list[Run]) -> list[str]:
    names = {content: name for run in runs for content, name in codes(run).items()}
    counts = collections.Counter(content for run in runs for content in codes(run))
    listed = "; ".join(f"{names[content]} ({n} run{'s' * (n > 1)})" for content, n in counts.items())
    return [f"mixed code. The runs were trained with: {listed}."] if len(counts) > 1 else []

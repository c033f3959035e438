"""Copies a run's metrics to Weights & Biases. Trouble with that service never costs the run."""

import contextlib
import html
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from gptjax.config import Config, as_dict
from gptjax.run.charts import flattened
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console
from gptjax.system.background import Background
from gptjax.system.errors import Error
from gptjax.system.files import is_remote, write_atomic

FINISHING_SECONDS = 120.0


def require_wandb(config: Config) -> None:
    if config.train.wandb_project:
        try:
            from wandb import init  # noqa: F401  (Its own `wandb` folder of logs would pass a plain import.)
        except ImportError:
            raise Error("train.wandb_project needs Weights & Biases. Run: pip install wandb") from None


@contextlib.contextmanager
def tracker(config: Config, workdir: Workdir) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that logs a line of metrics, if the config names a project."""
    if not config.train.wandb_project:
        yield lambda _: None
        return
    run: Any = None

    def start() -> None:
        nonlocal run
        run = _start(config, workdir)

    def log(metrics: dict[str, Any]) -> None:
        step, values = metrics["step"], flattened(metrics)
        service.submit(lambda: run and run.log({k: _shown(v) for k, v in values.items()}, step=step, commit=True))

    service = Background(lambda error: console.warn(f"the run goes on without Weights & Biases, which failed: {error}"))
    service.submit(start)
    failed = True
    try:
        yield log
        failed = False
    finally:
        service.submit(lambda: run and run.finish(exit_code=int(failed)))
        if not service.close(FINISHING_SECONDS):
            console.warn("Weights & Biases may lack the last lines. metrics.jsonl has them all.")


def _shown(value: float | str) -> Any:
    """A bare string gets no panel. A page gets one, with a slider over the steps."""
    import wandb

    page = '<meta charset="utf-8"><pre style="white-space: pre-wrap">{}</pre>'
    return wandb.Html(page.format(html.escape(value))) if isinstance(value, str) else value


def _start(config: Config, workdir: Workdir) -> Any:
    import wandb

    name = workdir.path / "wandb_id.txt"  # So that a resumed run goes on in the same charts.
    if not name.exists():
        write_atomic(name, uuid.uuid4().hex[:16].encode())
    return wandb.init(
        project=config.train.wandb_project,
        id=name.read_text().strip(),
        resume="allow",
        name=os.environ.get("WANDB_NAME") or workdir.path.name,
        config=as_dict(config),
        allow_val_change=True,
        dir=None if is_remote(workdir.path) or "WANDB_DIR" in os.environ else str(workdir.path),
        reinit="create_new",
        settings=wandb.Settings(console="off", quiet=True),
    )

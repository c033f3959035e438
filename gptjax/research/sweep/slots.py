"""Shares this machine's chips, GPUs or cores among a sweep's workers."""

import dataclasses
import os
import shutil
import subprocess

from gptjax.system import runtime
from gptjax.system.errors import require

IN_WORKER = "GPTJAX_SWEEP_WORKER"
MOST_WORKERS = 1024
_TPU_PORT = 8476


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one worker may use."""

    env: dict[str, str] = dataclasses.field(default_factory=dict)
    cores: list[int] | None = None


def find_slots(parallel: int | bool) -> list[Slot]:
    """One for each TPU chip, GPU or share of the cores, found without opening any. A single one has them all."""
    require(
        IN_WORKER not in os.environ,
        'A file of extensions starts a sweep when it is imported. Put that under `if __name__ == "__main__":`.',
    )
    require(1 <= parallel <= MOST_WORKERS, f"--parallel={parallel} must be 1 or more, up to {MOST_WORKERS:,}.")
    if parallel == 1 and parallel is not True:
        return [Slot()]
    alone = {"SLURM_STEP_NUM_TASKS": "1"}  # Or the workers would join as the hosts of one run.
    if devices := [] if os.environ.get("JAX_PLATFORMS") == "cpu" else _tpu_chips() or _gpus():
        require(parallel <= len(devices), f"--parallel={parallel} is more than this machine's {len(devices)} devices.")
        return [Slot(env | alone) for env in devices[: None if parallel is True else parallel]]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    count = len(cores) or os.cpu_count() or 1 if parallel is True else parallel
    return [Slot(alone, cores[number::count] or None) for number in range(count)]


def _tpu_chips() -> list[dict[str, str]]:
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    chips = visible.split(",") if visible else [str(chip) for chip in range(runtime.tpu_chips())]
    one_chip = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
    one_chip |= {"TPU_WORKER_HOSTNAMES": "localhost", "CLOUD_TPU_TASK_ID": "0", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    return [
        one_chip | {"TPU_VISIBLE_CHIPS": chip, "TPU_PROCESS_PORT": port, "TPU_PROCESS_ADDRESSES": f"localhost:{port}"}
        for chip, port in ((chip, str(_TPU_PORT + number)) for number, chip in enumerate(chips))
    ]


def _gpus() -> list[dict[str, str]]:
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if "CUDA_VISIBLE_DEVICES" not in os.environ and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True)
        names = [] if listing.returncode else listing.stdout.decode().split()
    return [{"CUDA_VISIBLE_DEVICES": name} for name in names if name.strip() not in ("", "-1")]

"""Joins the processes of a pod or cluster, and lets them agree. With one process, nothing is sent."""

import contextlib
import functools
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gptjax.system import console, runtime
from gptjax.system.errors import Error, Outage, exit_status, require

HEARTBEAT_SECONDS = 60  # When a process has been silent for this long, JAX ends the others.
POLL_SECONDS = 0.5
VISIBLE_SECONDS = 10  # A network disk may take a moment to show one host's new file to another.
_HOST_LOST = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|[Cc]oordination")


def connect(coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None) -> None:
    """Joins the other hosts: those named, or those of a Cloud TPU slice or a Slurm step.

    Call it before JAX computes anything. On a single machine it does nothing. Otherwise it sets JAX up for the rest
    of the process, and mutes gptjax on every host but the first.
    """
    if not jax.distributed.is_initialized():
        _join(coordinator, num_processes, process_id)
    if jax.distributed.is_initialized() and jax.process_count() > 1 and jax.default_backend() == "gpu":
        _compile_together()


def _compile_together() -> None:
    """Switches the compilation cache off, unless the user has asked for it.

    GPU hosts share out a program's autotuning, and each waits up to 24 hours for the others' results. One that
    finds the program in its cache never sends any, and only the first host writes to the cache. Tuning apart is no
    cure: hosts may then order their collectives differently, and deadlock.
    """
    if jax.config.values["jax_enable_compilation_cache"] and "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads the setting only once.
        console.note("The compilation cache is off, since GPU hosts must all compile together.")


def _join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    if (coordinator, num_processes, process_id) == (None, None, None):
        options = _detect_cluster()
    elif coordinator is None or num_processes is None or process_id is None:
        raise Error("Give all of --coordinator=HOST:PORT, --num_processes and --process_id, or none.")
    else:
        require(coordinator.rpartition(":")[2].isdigit(), f"--coordinator={coordinator} should be HOST:PORT.")
        require(0 <= process_id < num_processes, f"--process_id must be from 0 to {num_processes - 1}.")
        options = {
            "coordinator_address": coordinator,
            "num_processes": num_processes,
            "process_id": process_id,
            "cluster_detection_method": "deactivate",
        }
    if options is None:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the training loop.
    try:
        jax.distributed.initialize(**options, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    except (RuntimeError, ValueError) as error:
        if not options and jax.process_count() == 1:
            return  # A lone TPU VM, on which JAX had already started.
        raise Error(f"Cannot join the other hosts. Call gptjax.connect() before using JAX. ({error})") from error
    if not is_first():
        console.mute()


def _detect_cluster() -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, from the environment alone, or None on a single machine."""
    env = os.environ
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        options: dict[str, Any] = {"cluster_detection_method": "slurm"}
        # JAX alone would give each task one GPU, and leave a node's others idle.
        if gpus := len([name for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]):
            local_tasks = -(-tasks // int(env["SLURM_STEP_NUM_NODES"]))
            # With --gpus-per-task, Slurm has divided them already.
            share = 0 if env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(gpus) else gpus // local_tasks
            first = int(env["SLURM_LOCALID"]) * share
            options["local_device_ids"] = list(range(first, first + share) if share else range(gpus))
        return options
    if env.get("JAX_PLATFORMS") == "cpu" or not runtime.has_tpu():
        return None
    if "TPU_PROCESS_ADDRESSES_PATH" in env or int(env.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return {}
    if workers := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):  # On Kubernetes and Colab.
        return {} if "," in workers else None
    return None if "TPU_SKIP_MDS_QUERY" in env else {}


def is_first() -> bool:
    return jax.process_index() == 0


def highest(*values: int) -> list[int]:
    """Each value's maximum over the hosts. Every host must call this at the same point."""
    return list(highest_later(lambda: values)())


def highest_later(values: Callable[[], Sequence[int]]) -> Callable[[], Sequence[int]]:
    """Queues `highest(*values())` on the devices, and returns a function that waits for the answer.

    That wait is for the work queued before this call, and for none queued since. A lone host has nobody to tell,
    so it looks at `values` only when the answer is wanted.
    """
    if jax.process_count() == 1:
        return values
    by_device, maximum = _meeting()
    row = np.array([values()], np.int32)
    rows = jax.make_array_from_callback((jax.device_count(), row.size), by_device, lambda _: row)
    with jax.set_mesh(by_device.mesh):
        return maximum(rows).tolist


@functools.cache
def _meeting() -> tuple[Any, Callable[[jax.Array], jax.Array]]:
    """The sharding that gives each device a row, and the program that gives each the columns' maxima."""
    mesh = Mesh(np.array(jax.devices()), ("devices",), axis_types=(AxisType.Auto,))
    maximum = jax.jit(lambda rows: rows.max(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("devices")), maximum


def on_first(work: Callable[[], Any]) -> Any:
    """Runs `work` on the first host. Every host gets its result, which must suit JSON, or its `Error`."""
    if jax.process_count() == 1:
        return work()
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result({"result": work()})
        except (Error, OSError) as error:
            outcome.set_result({"error": str(error), "passing": isinstance(error, Outage)})
        except BaseException as error:
            outcome.set_exception(error)

    if is_first():
        threading.Thread(target=attempt, daemon=True).start()
    # The hosts keep meeting while the work goes on, so that no barrier times out, however long it takes.
    message, size = b"", 0
    while not size:
        if is_first() and wait([outcome], timeout=POLL_SECONDS).done:
            message = json.dumps(outcome.result()).encode()
        (size,) = highest(len(message))
    reply = json.loads(bytes(highest(*message.ljust(size, b"\0"))))
    if "error" in reply:
        raise (Outage if reply["passing"] else Error)(reply["error"])
    return reply["result"]


def on_each(work: Callable[[], Any]) -> Any:
    """Runs `work`, which must not involve the other hosts. If it fails on one, it fails on all."""
    try:
        result = work()
    except Exception as error:
        highest(exit_status(error))
        raise
    if status := highest(0)[0]:
        raise failed_elsewhere(status)
    return result


def failed_elsewhere(status: int) -> Error:
    return (Outage if status == Outage.status else Error)("Another host failed. Its output says why.")


@contextlib.contextmanager
def depending_on_others() -> Iterator[None]:
    """Reports the loss of another host as an outage."""
    try:
        yield
    except Exception as error:
        root: BaseException = error
        while root.__cause__:  # It may have come as the failure of a save.
            root = root.__cause__
        lost = isinstance(root, ValueError | RuntimeError) and _HOST_LOST.search(str(root))
        if isinstance(error, Outage) or not (lost and jax.distributed.is_initialized()):
            raise
        cause = str(root).partition("\n")[0][:300]
        raise Outage(f"Another host is gone or out of reach ({cause}). Start the same command on all again.") from error


def require_shared(folder: epath.Path) -> None:
    """Refuses a folder in which some host cannot see what the first one writes."""
    if jax.process_count() == 1:
        return

    def leave_mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (name := f".probe-{uuid.uuid4().hex}")).write_bytes(b"")
        return name

    mark = folder / on_first(leave_mark)
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not (seen := mark.exists()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    (blind,) = highest(0 if seen else jax.process_index())
    on_first(mark.unlink)
    require(
        not blind,
        f"Process {blind} cannot see what process 0 writes in the work directory {folder}. "
        "Give every host the same gs:// path, or a folder on a disk that they share.",
    )

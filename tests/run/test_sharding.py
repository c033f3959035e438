"""Which mesh a config gets, and how a cluster is recognised."""

import jax
import pytest

import gptjax
from gptjax.config import Config, build
from gptjax.run.mesh import mesh_shape
from gptjax.system import hosts, runtime


def shape(devices, parameters=10**8, **overrides):
    config = gptjax.load_config("125m", {key.replace("__", "."): value for key, value in overrides.items()})
    return mesh_shape(build(Config, config), devices, 16 * parameters)


def test_defaults_split_the_weights_only_when_they_are_large():
    assert shape(8) == (8, 1, 1)
    assert shape(8, parameters=10**9) == (2, 4, 1)  # 16 GB of state, in parts of at most 4 GiB.
    assert shape(8, parameters=10**11) == (1, 8, 1)
    assert shape(8, mesh__tensor=2) == (4, 1, 2)
    assert shape(8, mesh__data=2) == (2, 4, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mesh__data": 3}, "number of devices, 8.*8x1x1, 4x2x1"),
        ({"mesh__tensor": 8}, "12 key-value heads.*2x1x4"),
        ({"train__batch_size": 20}, "such as 16 or 24"),
    ],
)
def test_what_does_not_divide_is_refused_with_values_that_do(overrides, message):
    with pytest.raises(gptjax.Error, match=message):
        shape(8, **overrides)


SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("env", "tpu", "expected"),
    [
        ({}, False, None),
        ({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, False, None),  # In an allocation, but not under srun.
        (SLURM, False, {"cluster_detection_method": "slurm"}),
        (
            SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"},
            False,
            {"cluster_detection_method": "slurm", "local_device_ids": [2, 3]},
        ),
        (
            SLURM | {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "a100:2"},
            False,
            {"cluster_detection_method": "slurm", "local_device_ids": [0, 1]},
        ),
        ({}, True, {}),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, {}),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1", "TPU_SKIP_MDS_QUERY": "1"}, True, {}),
        ({"TPU_PROCESS_ADDRESSES_PATH": "workers.txt", "TPU_SKIP_MDS_QUERY": "1"}, True, {}),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, {}),
    ],
)
def test_only_a_cluster_is_joined(monkeypatch, env, tpu, expected):
    calls = []
    monkeypatch.setattr(hosts.os, "environ", env)
    monkeypatch.setattr(runtime, "has_tpu", lambda: tpu)
    monkeypatch.setattr(jax.distributed, "initialize", lambda heartbeat_timeout_seconds, **rest: calls.append(rest))
    hosts.connect()
    assert calls == ([] if expected is None else [expected])

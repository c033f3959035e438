"""The flags that `configure` sets, on stand-ins for the machine and its libraries, and against the real jaxlib."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jaxlib
import pytest

import gptjax
from gptjax.system import runtime, xla_flags

SCHEDULER = "xla_gpu_enable_latency_hiding_scheduler"
GATHER = "xla_enable_async_all_gather"
TPU_FLAGS = {name for flags in xla_flags.TPU.values() for name in flags}
JAXLIB = Path(jaxlib.__file__).with_name("libjax_common.so")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="JAX has GPUs and TPUs only on Linux")


def library(path, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\0".join([b"\x7fELF", *map(str.encode, flags), b""]))
    return path


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Returns what `configure` leaves in the two variables, on a machine with a GPU or with that PCI device."""

    def configure(device, knows, **own):
        env = {name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
        monkeypatch.setattr(os, "environ", env | own)
        monkeypatch.setattr(runtime, "has_nvidia_gpu", lambda: device == "gpu")
        monkeypatch.setattr(runtime, "_PCI_DEVICES", tmp_path)
        (tmp_path / "0000:00:04.0").mkdir()
        (tmp_path / "0000:00:04.0/vendor").write_text("0x1ae0\n")
        (tmp_path / "0000:00:04.0/device").write_text(f"{device}\n")
        library(tmp_path / "jax_plugins/xla_cuda12/xla_cuda_plugin.so", *knows)
        os.environ["TPU_LIBRARY_PATH"] = str(library(tmp_path / "libtpu.so", SCHEDULER, *knows))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)
        for _ in range(2):  # As in a sweep's worker, which inherits them.
            gptjax.configure(allocator=False)
        return os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")

    return configure


@pytest.mark.parametrize(
    ("own", "knows", "expected"),
    [
        (None, [SCHEDULER], f"--{SCHEDULER}=true"),
        ("--xla_dump_to='a b'", [SCHEDULER], f"--{SCHEDULER}=true --xla_dump_to='a b'"),
        (f"--{SCHEDULER}=false", [SCHEDULER], f"--{SCHEDULER}=false"),
        ("flags.txt", [SCHEDULER], "flags.txt"),
        (None, [f"{SCHEDULER}_v2", f"R'{SCHEDULER}"], None),
    ],
)
def test_a_gpu_gets_what_its_plugin_knows_and_the_user_left_open(configured, own, knows, expected):
    assert configured("gpu", knows, **{"XLA_FLAGS": own} if own else {}) == (expected, None)


@pytest.mark.parametrize(
    ("device", "own", "knows", "expected"),
    [
        ("0x005e", "", TPU_FLAGS, f"--{GATHER}=true"),  # v4
        ("0x0062", "", TPU_FLAGS, ""),  # v5p
        ("0x0063", "--a=1", [GATHER], f"--{GATHER}=true --a=1"),  # v5e
        ("0x0063", f"--no{GATHER}", [GATHER], f"--no{GATHER}"),
        ("0x0063", "", ["xla_tpu_scoped_vmem_limit_kib"], ""),
        ("0x006f", "", ["xla_tpu_scoped_vmem_limit_kib"], "--xla_tpu_scoped_vmem_limit_kib=98304"),  # v6e
        ("0x0042", "", TPU_FLAGS, ""),  # Google's network card, on a machine with no accelerator.
    ],
)
def test_a_tpu_gets_those_of_its_generation(configured, device, own, knows, expected):
    assert configured(device, knows, LIBTPU_INIT_ARGS=own) == (None, expected)


def test_jaxlib_refuses_just_the_flags_that_are_not_found_in_it():
    """Of flags in use, flags that XLA has dropped, and one that it never had."""
    dropped = ["xla_gpu_graph_level", "xla_gpu_enable_triton_softmax_fusion", "xla_gpu_enable_latency_hiding"]
    names = [*xla_flags.GPU, "xla_gpu_deterministic_ops", *dropped]
    env = os.environ | {"XLA_FLAGS": " ".join(f"--{name}=1" for name in names)}
    program = "from jaxlib import xla_client; xla_client.make_cpu_client(); xla_client.CompileOptions()"
    errors = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True).stderr
    assert re.findall(r"--(\w+)=1", errors) == dropped
    assert [name for name in names if not xla_flags.defines(JAXLIB, name)] == dropped

"""Keeps every test off the network and out of the user's cache, shares compiled programs, and finds outside data."""

import gc
import os
import shutil
import signal
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
from extended import drop_extensions
from hypothesis import settings

import gptjax

# Left alone, several libraries probe cloud metadata addresses.
os.environ.update(
    JAX_PLATFORMS="cpu",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    HF_HUB_DISABLE_TELEMETRY="1",
)
# Tests run side by side, and an idle thread of NumPy's or PyTorch's spins on a core that another test needs.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

pytest_plugins = ["gcs_emulator", "runs"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--compile-fast", action="store_true", help="leave the machine code unoptimized")


def compile_fast():
    """Most tests spend their time compiling. These flags change only the last stage, which makes the machine code."""
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if metadata.version("jaxlib").startswith("0.10."):  # It still has the older code generator, which is twice as fast.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*os.environ.get("XLA_FLAGS", "").split(), *flags])


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Parallel workers inherit the folder and the flags.
        cache = os.environ["GPTJAX_CACHE"] = tempfile.mkdtemp(prefix="gptjax-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        if config.getoption("--compile-fast"):
            compile_fast()
    # Tests send these, which nohup or a shell's & has every process ignore.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    # Many tests compile the same small model. Their processes, and those that they start, share every program.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    gptjax.configure(allocator=False)
    gc.set_threshold(100_000)  # Tracing makes objects so fast that the default would collect all the time.


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True, scope="module")
def forget_extensions():
    """Those that a test file registers are its own."""
    yield
    drop_extensions()


@pytest.fixture(scope="session")
def data_file():
    def find(name):
        path = Path(os.environ.get("GPTJAX_DATA", ""), name)
        if not os.environ.get("GPTJAX_DATA") or not path.is_file():
            pytest.skip(f"needs {name} in the folder that GPTJAX_DATA names")
        return path

    return find

"""PyTorch and CTranslate2 multiply by MKL, which holds back on AMD's processors. That would flatter gptjax."""

import os
import subprocess
from pathlib import Path

CPU = Path("/proc/cpuinfo")
# What Intel's MKL asks before it uses its fast code: the names differ between its versions.
AS_INTEL = """
int mkl_serv_intel_cpu_true() { return 1; }
void *mkl_serv_get_cpu_true() { return mkl_serv_intel_cpu_true; }
void *mkl_serv_get_cpu() { return mkl_serv_intel_cpu_true; }
int mkl_serv_intel_cpu() { return 1; }
"""


def pass_for_intel(scratch):
    """For the processes that start from here on, while the folder `scratch` lasts."""
    if CPU.exists() and "AuthenticAMD" in CPU.read_text():
        library = Path(scratch, "intel.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=AS_INTEL.encode(), check=True)
        os.environ.update(LD_PRELOAD=str(library), CT2_USE_MKL="1")
        print("MKL is told that this processor is Intel's")

"""Installs gptjax as users do, into clean environments outside the checkout, then trains and samples there.

`wheel` builds the working tree's wheel from its source archive, `git` installs the last commit by its URL, and `colab`
runs the notebooks' install cell on each set of versions that Colab's TPU image has had. It needs git and uv.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
GIT_URL = f"git+{CHECKOUT.as_uri()}"
COLAB_PYTHON, COLAB_FLAX = "3.13", "0.11.2"
COLAB_JAX_IS_KEPT = {"0.7.2": False, "0.11.2": True}
SHORT = "--config.train.steps=20", "--config.data.max_tokens=100000", "--config.data.sample_chars=500000"


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    expect(result.returncode == 0, f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def expect(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def environment(uv, folder, *requirements, python=sys.executable):
    run(uv, "venv", f"--python={python}", folder / "venv")
    run(uv, "pip", "install", f"--python={folder / 'venv'}", *requirements)
    return folder / "venv" / "bin"


def train_and_sample(programs, folder, *overrides):
    output = run(programs / "gptjax", "--config=tiny", *overrides, cwd=folder)
    expect("Finished at step" in output and "--- sample ---" in output, f"tiny did not train and sample:\n{output}")
    flags = "--model=runs/tiny", "--prompt=def ", "--temperature=0", "--max_new_tokens=8", "--json"
    sample = json.loads(run(programs / "python", "-m", "gptjax.main", "sample", *flags, cwd=folder))
    expect(sample["text"], "the sample is empty")
    return output.partition("\n")[0]


def check_wheel(uv, folder):
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0")
    names = [name for name in listed if (CHECKOUT / name).is_file()]
    for name in names:  # A copy, since files left by an earlier build could hide an omission.
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / "source" / name)
    run(uv, "build", f"--python={sys.executable}", f"--out-dir={folder}", folder / "source")
    shutil.rmtree(folder / "source")
    (wheel,) = folder.glob("*.whl")
    wanted = {name for name in names if name.startswith("gptjax/")}
    wanted |= {f"gptjax/{name}" for name in names if name.startswith("configs/")}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    expect(packed == wanted, f"the wheel and the checkout differ in {sorted(packed ^ wanted)}. See setup.cfg.")
    programs = environment(uv, folder, f"--constraint={CHECKOUT / 'constraints.txt'}", wheel)
    return f"{len(packed)} files. {train_and_sample(programs, folder, *SHORT)}"


def check_git(uv, folder):
    return train_and_sample(environment(uv, folder, GIT_URL), folder, *SHORT)


def check_colab(uv, folder):
    notebook = json.loads((CHECKOUT / "experiments/notebooks/train.ipynb").read_text())
    cell = next("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    cell = re.sub(r'(?m)^SOURCE = ""', f"SOURCE = {GIT_URL!r}", cell)
    results = []
    for version, kept in COLAB_JAX_IS_KEPT.items():
        (place := folder / version).mkdir()
        runtime = "pip", f"jax[tpu]=={version}", f"flax=={COLAB_FLAX}", "matplotlib"
        programs = environment(uv, place, *runtime, python=COLAB_PYTHON)
        before = versions(programs)
        for _ in range(2):
            run(programs / "python", "-c", cell, cwd=place)
        after = versions(programs)
        for name in before:
            expect((before[name] == after[name]) == kept, f"{name} went from {before[name]} to {after[name]}")
        run(programs / "python", "-m", "pip", "check")
        results.append(f"from {before} to {after}. {train_and_sample(programs, place, *SHORT)}")
    return "\n  ".join(results)


def versions(programs):
    packages = json.loads(run(programs / "python", "-m", "pip", "list", "--format=json"))
    return {entry["name"]: entry["version"] for entry in packages if entry["name"] in ("jax", "jaxlib", "libtpu")}


CHECKS = {"wheel": check_wheel, "git": check_git, "colab": check_colab}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--uv", type=os.path.abspath, default=shutil.which("uv"), help="the path of uv")
    args = parser.parse_args()
    expect(args.uv, "this needs uv. Run: pip install uv")
    os.environ.pop("PYTHONPATH", None)
    # Left alone, libtpu asks the cloud's metadata server where it is.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ENABLE_RUNTIME_UPTIME_TELEMETRY="0")
    for check in args.checks:
        with tempfile.TemporaryDirectory(prefix="gptjax-install-") as scratch:
            os.environ["GPTJAX_CACHE"] = os.path.join(scratch, "cache")
            print(f"{check}: ok. {CHECKS[check](args.uv, Path(scratch))}", flush=True)

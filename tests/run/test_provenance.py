import json
import shutil
import subprocess

import pytest

from gptjax.run.provenance import package_code

read = package_code.__wrapped__


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output([*command, *arguments], cwd=folder, text=True).strip()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_an_edit_and_a_wheel_inside_someone_elses_repository(tmp_path):
    (package := tmp_path / "gptjax").mkdir()
    (package / "__init__.py").write_text("a = 1\n")
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "First")
    clean = read(package)
    assert (clean["commit"], clean["modified"]) == (git(tmp_path, "rev-parse", "HEAD"), False)

    wheel = shutil.copytree(package, tmp_path / "venv/gptjax")
    (wheel / "configs").mkdir()
    (wheel / "configs/tiny.py").touch()
    assert read(wheel) == {"commit": None, "modified": False, "source": clean["source"]}
    (about := tmp_path / "venv/gptjax-0.1.0.dist-info").mkdir()
    (about / "direct_url.json").write_text(json.dumps({"vcs_info": {"commit_id": "abc"}}))
    assert read(wheel)["commit"] == "abc"

    (package / "__init__.py").write_text("a = 2\n")
    assert read(package)["modified"]
    assert read(package)["source"] != clean["source"]


def test_a_run_records_its_code(unbroken):
    (start,) = json.loads((unbroken / "run.json").read_text())["starts"]
    assert package_code().items() < start["code"].items()

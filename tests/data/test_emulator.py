"""The emulator serves each client that gptjax uses, in this process and in others."""

import subprocess
import sys

import pytest

from gptjax.system.files import as_path


def test_paths_write_list_and_remove(bucket):
    folder = as_path(bucket) / "a b"
    (folder / "inner" / "é.txt").write_bytes(b"one\r\n--")
    (folder / "large").write_bytes(large := bytes(range(256)) * 30_000)
    assert sorted(path.name for path in folder.iterdir()) == ["inner", "large"]
    assert (folder / "inner" / "é.txt").read_bytes() == b"one\r\n--"
    assert (folder / "large").read_bytes() == large
    folder.rmtree()
    assert not folder.exists()


@pytest.mark.slow
def test_orbax_in_another_process_saves_and_restores(bucket, gcs_server):
    script = """
import sys, numpy, orbax.checkpoint as ocp
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(sys.argv[1], {"w": numpy.arange(5)})
    checkpointer.wait_until_finished()
    print(checkpointer.restore(sys.argv[1])["w"].tolist())
"""
    done = subprocess.run([sys.executable, "-c", script, f"{bucket}/1"], capture_output=True, text=True, timeout=90)
    assert done.stdout.strip() == "[0, 1, 2, 3, 4]", done.stderr
    assert "1/manifest.ocdbt" in gcs_server.buckets[bucket.removeprefix("gs://")]

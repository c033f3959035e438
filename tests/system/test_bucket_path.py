"""Paths on a bucket, against the emulator."""

import fsspec
import jax.numpy as jnp
from etils import epath

from gptjax.storage.run.checkpoints import Checkpoints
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


def test_a_listing_shows_what_another_host_has_written(bucket):
    folder, other_host = as_path(bucket) / "run", fsspec.filesystem("gcs", skip_instance_cache=True)
    (folder / "first").write_bytes(b"1")
    assert [path.name for path in folder.iterdir()] == ["first"]
    other_host.pipe_file(f"{folder}/second", b"2")
    other_host.rm_file(f"{folder}/first")
    assert [path.name for path in folder.iterdir()] == ["second"]
    assert not (folder / "first").exists()


def test_orbax_never_lets_epath_choose_the_client(bucket, monkeypatch):
    """That would be TensorFlow's where it is installed, and otherwise one that remembers listings."""
    chosen_for, choose = [], epath.gpath.PosixGPath._backend.fget
    monkeypatch.setattr(epath.gpath.PosixGPath, "_backend", property(lambda p: chosen_for.append(p) or choose(p)))
    tree, writer = {"w": jnp.arange(5)}, Checkpoints(as_path(bucket) / "checkpoints")
    for step in (1, 2, 2):  # Orbax also prunes and overwrites.
        writer.save(step, tree, {}, keep=1, keep_best=False)
    writer.wait()
    reader = Checkpoints(as_path(bucket) / "checkpoints")
    step, restored = reader.restore_newest(tree, reader.steps())
    assert (reader.steps(), step, restored["w"].tolist()) == ([2], 2, [0, 1, 2, 3, 4])
    assert [path for path in chosen_for if str(path).startswith("gs://")] == []

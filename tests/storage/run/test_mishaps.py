"""Checkpoints of a few arrays, under flipped bits, outages, odd names, pruning and other people's files."""

import errno
import json
import os
import resource
import socket
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from damage import NAMES, each_harm, flip, largest_file
from gcs_emulator import Handler, failure
from runs import finish, snapshot, spawn

import gptjax
from gptjax.storage.run import failures
from gptjax.storage.run.checkpoints import Checkpoints
from gptjax.storage.run.claim import claim
from gptjax.system import orbax_internals
from gptjax.system.checksums import checksum
from gptjax.system.errors import Outage
from gptjax.system.files import as_path, write_atomic

VALUES = np.arange(6000, dtype=np.float32).reshape(60, 100)


def tree(step=1):
    return {"step": jnp.int32(step), "params": {"w": jnp.asarray(VALUES + step)}}


def opened(folder):
    return Checkpoints(as_path(folder))


def save(folder, *steps, keep=2, score=None):
    checkpoints = opened(folder)
    for step in steps:
        checkpoints.save(step, tree(step), {"loss": None, "score": score}, keep, keep_best=True)
    checkpoints.wait()
    return checkpoints


def newest(folder, set_aside=True):
    checkpoints = opened(folder)
    step, found = checkpoints.restore_newest(tree(), checkpoints.steps(), set_aside)
    assert found["step"] == step and np.array_equal(found["params"]["w"], VALUES + step)
    return step


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(failures, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(orbax_internals, "CHUNK_VALUES", 1000)
    monkeypatch.setattr(orbax_internals, "RETRIES", {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"})
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)


def test_the_checksum_is_crc32c():
    """The check value from the catalogue of CRCs, and an example of RFC 3720."""
    assert (checksum(b"123456789"), checksum(np.zeros((2, 4), np.float32))) == ("e3069283", "8a9136aa")


def test_harm_to_any_file_is_noticed_or_changes_nothing(tmp_path):
    save(tmp_path, 1, 2, score=0.125)
    noticed = set()
    for harm in each_harm(tmp_path / "2", flips=4):
        if newest(tmp_path, set_aside=False) == 1:
            noticed.add(harm[0].name)
        else:
            assert opened(tmp_path).notes(2) == {"loss": None, "score": 0.125, "step": 2}, harm
    assert noticed >= {"_CHECKPOINT_METADATA", "manifest.ocdbt", largest_file(tmp_path / "2").name}


@pytest.mark.one_version
def test_each_bit_of_the_indexs_header_is_damage(tmp_path):
    save(tmp_path, 1, 2)
    for at in range(14):
        flip(tmp_path / "2/manifest.ocdbt", at, bit=1)
        assert newest(tmp_path, set_aside=False) == 1
        flip(tmp_path / "2/manifest.ocdbt", at, bit=1)


def test_a_renamed_checkpoint_does_not_pass_for_another_step(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "1").rename(tmp_path / "5")
    with pytest.raises(gptjax.Error, match=r"holds step 1\. Rename it to 1"):
        newest(tmp_path)
    (tmp_path / "5").rename(tmp_path / "1")
    assert newest(tmp_path) == 1


def test_a_write_that_does_not_fit_names_its_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError, match="large") as caught:
            write_atomic(tmp_path / "a", bytes(4000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.filename, os.listdir(tmp_path)) == (str(tmp_path / "a"), [])


def test_orbax_reads_what_we_write_and_we_what_it_writes(tmp_path):
    save(tmp_path, 1)
    assert np.array_equal(ocp.PyTreeCheckpointer().restore(tmp_path / "1")["params"]["w"], VALUES + 1)
    ocp.PyTreeCheckpointer().save(tmp_path / "2", tree(2), custom_metadata={"step": 2})
    assert newest(tmp_path) == 2


@pytest.mark.one_version
def test_a_damaged_checkpoint_fails_to_verify_and_is_kept(tmp_path, capsys):
    checkpoints = save(tmp_path, 1, 2)
    checkpoints.verify(2, tree())
    flip(largest_file(tmp_path / "2"))
    damaged = largest_file(tmp_path / "2").read_bytes()
    with pytest.raises(gptjax.Error, match=r"does not read back \(params.w does not match its checksum"):
        checkpoints.verify(2, tree())
    assert checkpoints.steps() == [1]
    save(tmp_path, 3, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["2", "3"]
    save(tmp_path, 2).verify(2, tree())
    assert largest_file(tmp_path / "2.set-aside-1").read_bytes() == damaged
    assert "It is now 2.set-aside-1" in capsys.readouterr().err


@pytest.mark.one_version
@pytest.mark.parametrize(("like", "message"), [({"v": VALUES}, "lacks the array params.v"), ({"w": VALUES.T}, "shape")])
def test_asking_for_other_arrays_is_no_damage(tmp_path, like, message):
    checkpoints = save(tmp_path, 1)
    with pytest.raises(gptjax.Error, match=message):
        checkpoints.restore_newest({"params": jax.device_put(like)}, [1], set_aside=True)
    assert checkpoints.steps() == [1]


@pytest.mark.one_version
def test_a_failed_restore_frees_the_devices(tmp_path):
    checkpoints, both = opened(tmp_path), {"a": jnp.arange(13), "b": jnp.asarray(VALUES)}
    checkpoints.save(1, both, {}, keep=1, keep_best=False)
    checkpoints.wait()
    flip(largest_file(tmp_path))
    before = jax.live_arrays()
    with pytest.raises(gptjax.Error) as caught:
        checkpoints.restore(1, both)
    assert {*map(id, jax.live_arrays())} <= {*map(id, before)} and caught.match("b does not match")


@pytest.mark.one_version
def test_a_file_that_the_system_will_not_open_is_no_damage(tmp_path):
    save(tmp_path, 1, 2)
    file = largest_file(tmp_path / "2")
    file.unlink()
    file.symlink_to(file)
    with pytest.raises(gptjax.Error, match="Cannot read"):
        newest(tmp_path)
    assert opened(tmp_path).steps() == [1, 2]


@pytest.mark.parametrize("file", ["_CHECKPOINT_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/"])
def test_a_bucket_that_fails_is_no_damage(bucket, gcs_server, file):
    save(bucket, 1, 2)
    for status, kind in {503: Outage, 429: Outage, 403: gptjax.Error}.items():
        gcs_server.meddlers[bucket[5:]] = lambda _, path, status=status: f"2/{file}" in path and (status, "No.")
        with pytest.raises(gptjax.Error, match="Cannot read") as caught:
            newest(bucket)
        assert type(caught.value) is kind
    answers = iter([(503, "Not yet.")] * (1 if file == "_CHECKPOINT_METADATA" else 2))
    gcs_server.meddlers[bucket[5:]] = lambda _, path: (
        f"2/{file}" in path and "alt=media" in path and next(answers, None)
    )
    assert newest(bucket) == 2


@pytest.mark.parametrize("file", ["_CHECKPOINT_METADATA", "ocdbt.process_0/d/", "commit_success.txt"])
def test_a_save_that_a_bucket_fails_leaves_nothing_and_can_be_repeated(bucket, gcs_server, monkeypatch, file):
    checkpoints, store = save(bucket, 1), Handler.store
    with monkeypatch.context() as patch, pytest.raises(Outage, match="Cannot save"):
        patch.setattr(Handler, "store", lambda *a: failure(503, "No.") if f"2/{file}" in a[2] else store(*a))
        checkpoints.save(2, tree(2), {}, keep=1, keep_best=False)
        checkpoints.wait()
    assert newest(bucket) == 1
    assert sum(len(x) for name, (x, _) in gcs_server.buckets[bucket[5:]].items() if name[0] == "2") < VALUES.nbytes
    checkpoints.save(2, tree(2), {}, keep=1, keep_best=False)
    checkpoints.verify(2, tree())
    assert [path.name for path in as_path(bucket).iterdir()] == ["2"]


def test_a_save_that_does_not_fit_leaves_nothing_and_can_be_repeated(tmp_path, monkeypatch):
    # Under the limit, Python would store a module's bytecode cut short, for another process to fail on. Hence -B too.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    checkpoints, limits = save(tmp_path, 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(gptjax.Error, match="Make room") as caught:
            checkpoints.save(2, tree(2), {}, keep=1, keep_best=False)
            checkpoints.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not isinstance(caught.value, Outage) and os.listdir(tmp_path) == ["1"]
    checkpoints.save(2, tree(2), {}, keep=1, keep_best=False)
    checkpoints.verify(2, tree())


@pytest.mark.one_version
@pytest.mark.parametrize("mishap", ["unreadable", "damaged"])
def test_the_best_outlives_notes_that_cannot_be_read(tmp_path, monkeypatch, capsys, mishap):
    def stale(path):
        if str(path).endswith("1/_CHECKPOINT_METADATA"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    save(tmp_path, 1, score=1.0)
    read = type(as_path(tmp_path)).read_bytes
    with monkeypatch.context() as patch:
        if mishap == "unreadable":
            patch.setattr(type(as_path(tmp_path)), "read_bytes", stale)
        else:
            (tmp_path / "1/_CHECKPOINT_METADATA").write_text("")
        save(tmp_path, 2, keep=1, score=2.0)
    assert ("stay for now" if mishap == "unreadable" else "checkpoint 1 is damaged") in capsys.readouterr().err
    save(tmp_path, 3, keep=1, score=0.5 if mishap == "damaged" else 3.0)
    assert sorted(os.listdir(tmp_path)) == ["1", "3"]


@pytest.mark.one_version
def test_what_others_put_among_the_checkpoints_stays(tmp_path):
    folder = tmp_path / "checkpoints"
    save(tmp_path / "elsewhere", 2)
    save(folder, 1)
    (folder / "2").symlink_to(tmp_path / "elsewhere/2")
    for name in ("0", "1/mine", "3/mine", "03/d/mine", "4", "5/mine", "my.orbax-checkpoint-tmp/mine"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"mine: {name}")
    save(folder, 4, 5, 6, keep=1).clear_unfinished()
    assert sum(content.startswith(b"mine") for content in snapshot(folder).values()) == 7
    assert (opened(folder).steps(), newest(tmp_path / "elsewhere")) == ([2, 6], 2)
    assert os.listdir(folder / "1") == ["mine"]


def test_any_name_serves(tmp_path, bucket):
    for folder in (f"{tmp_path}/gs:/x.__lock/\udcff/{''.join(NAMES)}", f"{bucket}/{''.join(NAMES)}"):
        save(folder, 1, 2, 2, keep=1).verify(2, tree())
        assert (newest(folder), sorted(path.name for path in as_path(folder).iterdir())) == (2, ["2", "2.set-aside-1"])
    with claim(as_path(folder)):
        assert len(list(as_path(bucket).iterdir())) == 1 and (as_path(folder) / ".leases/1").exists()
    with pytest.raises(gptjax.Error, match="one line of UTF-8"):
        as_path(f"{bucket}/a\nb")


@pytest.mark.one_version
def test_a_name_that_looks_like_a_pattern_spares_the_runs_that_it_would_match(bucket):
    save(f"{bucket}/lr=1", 1)
    save(f"{bucket}/lr=*", 1, 2, keep=1)
    assert (newest(f"{bucket}/lr=1"), opened(f"{bucket}/lr=*").steps()) == (1, [2])
    assert str(as_path("/hf/runs") / "a") == "/hf/runs/a"


@pytest.mark.slow
def test_a_bucket_that_falls_silent_is_an_outage(bucket, gcs_server):
    """In a new process, since TensorStore reads its limit only once."""
    save(bucket, 1)
    over = threading.Event()
    gcs_server.meddlers[bucket[5:]] = lambda _, path: "ocdbt" in path and over.wait() and None
    program = f"""
import jax
from gptjax.storage.run import arrays, failures
from gptjax.system import files, orbax_internals
orbax_internals.STALL_SECONDS, orbax_internals.RETRIES = 1, {{"max_retries": 1, "initial_delay": "1ms"}}
place = files.as_path("{bucket}/1")
try:
    arrays.describe(place, {{}})
except Exception as error:
    print(type(failures.explained(error, place, "", "")).__name__)
"""
    try:
        assert finish(spawn(program=("-c", program)), timeout=120)[0] == "Outage\n"
    finally:
        over.set()


HOSTS = """
import json, pathlib, resource, sys
import jax, numpy as np
import gptjax
from gptjax.storage.run.checkpoints import Checkpoints
from gptjax.system import files, hosts, orbax_internals

folder, address, host = sys.argv[1:]
gptjax.connect(address, 2, int(host))
orbax_internals.CHUNK_VALUES = 500
values = np.arange(6000, dtype=np.float32).reshape(60, 100)
checkpoints, mesh, seen = Checkpoints(files.as_path(folder)), jax.make_mesh((4,), ("x",)), []

def placed(*axes):
    return jax.make_array_from_callback(values.shape, jax.NamedSharding(mesh, jax.P(*axes)), values.__getitem__)

def attempt(work):
    try:
        seen.append(work())
    except gptjax.Error as error:
        seen.append(str(error).split(" /")[0])

def save(step):
    checkpoints.save(step, {"w": placed("x"), "whole": placed()}, {}, 2, False)
    checkpoints.wait()

def restore():
    step, found = checkpoints.restore_newest({"w": placed(None, "x")}, [1, 2], set_aside=True)
    return step, all(np.array_equal(shard.data, values[shard.index]) for shard in found["w"].addressable_shards)

save(1)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1500 if host == "1" else limits[0], limits[1]))
attempt(lambda: save(2))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
save(2)
attempt(lambda: checkpoints.verify(2, {"w": values, "whole": values}))
attempt(restore)
hosts.on_first(lambda: [p.write_bytes(p.read_bytes()[::-1]) for p in pathlib.Path(folder).glob("2/*_1/d/*")])
attempt(restore)
attempt(lambda: checkpoints.verify(2, {"w": values}))
pathlib.Path(folder, f"seen-{host}").write_text(json.dumps(seen))
"""


def test_two_hosts_share_a_failed_save_and_damage_and_restore_in_another_layout(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish(*(spawn(tmp_path, address, host, devices=2, program=("-B", "-c", HOSTS)) for host in range(2)))
    for host in range(2):
        seen = json.loads((tmp_path / f"seen-{host}").read_text())
        assert seen == ["Cannot save a checkpoint in", None, [2, True], [1, True], "The checkpoint"]
    like = {"w": jnp.asarray(VALUES), "whole": jnp.asarray(VALUES)}
    assert all(np.array_equal(found, VALUES) for found in opened(tmp_path).restore(1, like).values())

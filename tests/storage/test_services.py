"""What users are told when Cloud Storage or the Hugging Face Hub refuses them, or is out of reach."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from small_models import same_weights, stored_model

import gptjax
from gptjax.storage.models import export_model, open_model

COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "Anonymous caller does not have storage.objects.list access"),
        (403, "The caller does not have permission"),
        (400, "Bucket is a requester pays bucket but no user project provided"),
    ],
)
@pytest.mark.parametrize("use", ["load", "export", "source", "tokenizer", "train"])
def test_a_bucket_that_refuses_gets_one_message(use, status, message, bucket, gcs_server, run_file, caplog):
    gcs_server.meddlers[bucket.removeprefix("gs://")] = lambda *_: (status, message)
    place = f"{bucket}/a"
    with pytest.raises(gptjax.Error, match=f"Cannot use {place} .*gcloud auth"):
        {
            "load": lambda: gptjax.load(place),
            "export": lambda: export_model(stored_model(), place),
            "source": lambda: gptjax.prepare(gptjax.load_config(run_file, {"data.source": place})),
            "tokenizer": lambda: gptjax.prepare(gptjax.load_config(run_file, {"data.tokenizer": place})),
            "train": lambda: gptjax.train(gptjax.load_config(run_file), place),
        }[use]()
    assert not [record for record in caplog.records if record.exc_info]


def test_a_local_failure_is_not_blamed_on_the_bucket(bucket, gcs_server, run_file, tmp_path):
    gptjax.system.files.write_atomic(f"{bucket}/a.txt", b"some text " * 100)
    (tmp_path / "file").touch()
    with pytest.raises(gptjax.Error, match="Cannot write the prepared data"):
        gptjax.prepare(gptjax.load_config(run_file, {"data.source": f"{bucket}/a.txt"}), tmp_path / "file" / "out")


@pytest.mark.slow
def test_an_installed_tensorflow_is_left_alone(bucket, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    program = f"from gptjax.system.files import write_atomic; write_atomic('{bucket}/a', b'a')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


class Hub(BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as the model owner/model. `server.down` names those that get a 503."""

    def log_message(self, *_):
        pass

    def reply(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(content), "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        name = self.path.rpartition("/")[2]
        if re.search(self.server.down, name):
            self.reply(503)
        elif "/owner/model/" not in self.path + "/":
            self.reply(401, X_Error_Code="GatedRepo" if "/gated/" in self.path else "RepoNotFound")
        elif "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files]
            self.reply(200, json.dumps(listing).encode())
        elif self.path.startswith("/api/"):
            about = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(about).encode())
        elif name in files:
            self.reply(200, files[name], ETag=oids[name])
        else:
            self.reply(404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.down = tmp_path / "model", "$^."
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: None)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("shard_bytes", [2**30, 1])
def test_a_model_on_the_hub_loads_and_then_outlives_an_outage(hub, shard_bytes, monkeypatch):
    monkeypatch.setattr("gptjax.storage.hf.weights.SHARD_BYTES", shard_bytes)
    export_model(stored_model(), hub.folder, "hf")
    assert same_weights(open_model("owner/model"), open_model(hub.folder))
    hub.down = ""
    assert same_weights(open_model("owner/model"), open_model(hub.folder))


@pytest.mark.parametrize(
    ("name", "down", "message"),
    [
        ("owner/model", "safetensors", "did not give its model.safetensors .*503"),
        ("owner/model", "", "did not give its config.json"),
        ("owner/other", "$^.", "no model on the Hugging Face Hub"),
        ("owner/gated", "$^.", "is gated"),
    ],
)
def test_an_outage_is_told_from_a_missing_model(hub, name, down, message):
    export_model(stored_model(), hub.folder, "hf")
    hub.down = down
    with pytest.raises(gptjax.Error, match=message):
        gptjax.load(name)

"""The `bucket` fixture: the part of Cloud Storage's JSON API that gcsfs, TensorStore and Orbax use.

Unlike gcp-storage-emulator, it honours `ifGenerationMatch`, on which TensorStore relies.
"""

import base64
import gzip
import hashlib
import itertools
import json
import os
import re
import threading
import time
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from packaging.version import Version

# Older releases of gcsfs's default class ask the real service about each bucket, over gRPC, whatever the emulator's
# address. It reads this as it is imported.
OLD_GCSFS = Version(metadata.version("gcsfs")) < Version("2026.12")
if OLD_GCSFS:
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

PAGE = 1000
ROUTE = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)(?:/(\w+)To(?:/b/(.+))?/o/(.+))?")


class Emulator(ThreadingHTTPServer):
    """`buckets` maps names to {object name: (content, resource)}. `downloads` lists (name, bytes sent)."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.buckets, self.uploads, self.downloads = {}, {}, []
        # By bucket: a function of a request's method and path. It may sleep, or return a status and a message to fail.
        self.meddlers = {}
        # By bucket, where the limit of one write a second to an object holds: the names of those that broke it.
        self.hasty = {}
        self.lock, self.generations = threading.Lock(), itertools.count(time.time_ns() // 1000)

    def environment(self, empty_folder):
        """The variables that send every client here."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            # With these, no client finds real credentials or asks a metadata server for some.
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_folder / "no-credentials.json"),
            "NO_GCE_CHECK": "true",
        }

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a request."""


def failure(status, message):
    return status, {"error": {"code": status, "message": message}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.query, self.extra = dict(parse_qsl(url.query)), {}
        self.body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(self.body) < size:
            raise ConnectionError
        match = ROUTE.fullmatch(url.path)
        meddle = self.server.meddlers.get(match and match[2])
        refusal = meddle and meddle(self.command, unquote(self.path))
        with self.server.lock:
            status, content = failure(*refusal) if refusal else self.route(match)
        if isinstance(content, dict):
            content, self.extra["Content-Type"] = json.dumps(content).encode(), "application/json"
        self.send_response(status)
        for name, value in {**self.extra, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def route(self, match):
        if not match or match[2] not in self.server.buckets:
            return failure(404, "The specified bucket does not exist.")
        bucket, name = match[2], unquote(match[4])
        objects = self.server.buckets[bucket]
        if match[1] == "/upload":
            return self.upload(bucket)
        if not match[3]:
            return 200, {"kind": "storage#bucket", "name": bucket, "id": bucket, "locationType": "region"}
        if not name:
            return 200, self.listing(objects)
        if match[5] and name in objects:
            status, resource = self.store(match[6] or bucket, unquote(match[7]), objects[name][0], self.query)
            if match[5] == "move" and status == 200:
                del objects[name]
            return status, {"done": True, "resource": resource} if match[5] == "rewrite" else resource
        if name not in objects:
            return failure(404, f"No such object: {bucket}/{name}")
        content, resource = objects[name]
        if self.query.get("generation", resource["generation"]) != resource["generation"]:
            return failure(404, f"No such object: {bucket}/{name}")
        if self.query.get("ifGenerationMatch", resource["generation"]) != resource["generation"]:
            return failure(412, "Precondition Failed")
        if self.query.get("ifGenerationNotMatch") == resource["generation"]:
            return 304, b""
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        return self.download(content, resource) if self.query.get("alt") == "media" else (200, resource)

    def download(self, content, resource):
        self.extra |= {"x-goog-generation": resource["generation"], "x-goog-metageneration": 1}
        status, size = 200, len(content)
        if resource.get("contentEncoding") == "gzip":
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return status, gzip.decompress(content)  # Whole, whatever range was asked for.
            self.extra["Content-Encoding"] = "gzip"
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start = int(wanted[1]) if wanted[1] else max(0, size - int(wanted[2]))
            stop = min(size, int(wanted[2]) + 1) if wanted[1] and wanted[2] else size
            if start >= size:
                return failure(416, "The requested range cannot be satisfied.")
            status, content = 206, content[start:stop]
            self.extra["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.server.downloads.append((resource["name"], len(content)))
        return status, content

    def listing(self, objects):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = {}
        for name, (_, resource) in objects.items():
            within = self.query.get("startOffset", "") <= name < self.query.get("endOffset", "\U0010ffff")
            if name.startswith(prefix) and within:
                folder, found, _ = name[len(prefix) :].partition(delimiter or "\0")
                entries[prefix + folder + found] = None if found else resource
        names = sorted(name for name in entries if name > self.query.get("pageToken", ""))
        page = names[: min(PAGE, int(self.query.get("maxResults", PAGE)))]
        listing = {
            "kind": "storage#objects",
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if len(page) < len(names) else None,
        }
        return {key: value for key, value in listing.items() if value}

    def upload(self, bucket):
        kind, query, content = self.query.get("uploadType"), self.query, self.body
        if "upload_id" in query:
            query, received = self.server.uploads[query["upload_id"]]
            place = re.fullmatch(r"bytes (\d+|\*)[-\d]*/(\d+|\*)", self.headers.get("Content-Range", "bytes 0/0"))
            if place[1] != "*":
                received[int(place[1]) :] = content
            if place[2] == "*" or len(received) < int(place[2]):
                self.extra |= {"Range": f"bytes=0-{len(received) - 1}"} if received else {}
                return 308, b""
            content = bytes(received)
        elif kind == "resumable":
            token = uuid.uuid4().hex
            self.server.uploads[token] = {**json.loads(content or "{}"), **query}, bytearray()
            address = f"{self.server.url}/upload/storage/v1/b/{bucket}/o"
            self.extra["Location"] = f"{address}?uploadType=resumable&upload_id={token}"
            return 200, b""
        elif kind == "multipart":
            mark = re.escape(self.headers.get_boundary().encode())
            end = rb"\r\n" if content.startswith(b"--" + self.headers.get_boundary().encode() + b"\r") else rb"\n"
            pattern = rb"\s*--M.*?EE(.*?)E--M.*?EE(.*)E--M--\s*".replace(b"E", end).replace(b"M", mark)
            about, content = re.fullmatch(pattern, content, re.DOTALL).groups()
            query = {**json.loads(about), **query}
        return self.store(bucket, query["name"], content, query)

    def store(self, bucket, name, content, query):
        import google_crc32c

        objects = self.server.buckets[bucket]
        current = objects[name][1]["generation"] if name in objects else "0"
        if query.get("ifGenerationMatch", current) != current:
            return failure(412, "Precondition Failed")
        if bucket in self.server.hasty and name in objects:
            age = datetime.now(UTC) - datetime.fromisoformat(objects[name][1]["updated"])
            if age.total_seconds() < 1:
                self.server.hasty[bucket].append(name)
                return failure(429, f"The object {bucket}/{name} exceeded the rate limit for object mutations.")
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        resource = {
            **{"kind": "storage#object", "bucket": bucket, "name": name, "size": str(len(content))},
            **{"generation": str(next(self.server.generations)), "metageneration": "1"},
            **{"timeCreated": now, "updated": now, "storageClass": "STANDARD"},
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
            **{key: query[key] for key in ["contentEncoding"] if key in query},
        }
        objects[name] = content, resource
        return 200, resource


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    """One server for the session, since the clients remember its address."""
    import fsspec.config

    server = Emulator()
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment(tmp_path_factory.mktemp("gcs")).items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf.setdefault("gcs", {}), "token", "anon")
        yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def bucket(gcs_server):
    """The gs:// URL of a new, empty bucket, which this process and its subprocesses can reach."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    gcs_server.buckets[name] = {}
    gcs_server.downloads.clear()
    yield f"gs://{name}"
    del gcs_server.buckets[name]
    gcs_server.uploads.clear()

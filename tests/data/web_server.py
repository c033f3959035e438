"""A loopback server of plain files and of datasets laid out as on the Hugging Face Hub, with faults to order."""

import hashlib
import json
import re
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 2


class WebServer(ThreadingHTTPServer):
    """`files` maps paths to bytes; a Hub dataset's are under `OWNER/NAME/`. `requests` lists the files asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.faults = {}, [], []
        self.ranges = self.etags = True
        self.drop_after = None  # Bytes of a file after which each connection breaks.
        self.limit_every = None  # Every n-th request is refused with 429.
        self.refusals = []  # The statuses of the next answers, each with the header that the Hub always sends.
        self.count = self.sent = 0

    def handle_error(self, request, client_address):
        """Clients hang up once they have enough."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.count += 1
        if server.refusals:
            self.reply(server.refusals.pop(0), RateLimit='"resolvers";r=0;t=250')
        elif server.limit_every and server.count % server.limit_every == 0:
            server.faults.append("limited")
            self.reply(429, RateLimit='"resolvers";r=0;t=0')
        elif tree := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)/tree/main/?([^/]*)", url.path):
            self.list_files(tree[1], unquote(tree[2]), int(parse_qs(url.query).get("cursor", [0])[0]))
        elif resolve := re.fullmatch(r"/datasets/([^/]+/[^/]+)/resolve/main/(.+)", url.path):
            self.reply(302, Location=f"/{resolve[1]}/{resolve[2]}")
        elif (name := unquote(url.path[1:])) in server.files:
            self.send_file(name, server.files[name])
        else:
            self.reply(404)

    def list_files(self, repository, folder, cursor):
        entries = [
            {"type": "file", "path": name[len(repository) + 1 :], "size": len(data), "oid": checksum(data)}
            for name, data in sorted(self.server.files.items())
            if name.startswith(f"{repository}/{folder}".rstrip("/") + "/")
        ]
        page = f"{self.server.url}/api/datasets/{repository}/tree/main/{quote(folder, safe='')}?cursor={cursor + PAGE}"
        link = {"Link": f'<{page}>; rel="next"'} if cursor + PAGE < len(entries) else {}
        content = entries[cursor : cursor + PAGE] or {"error": "Repository not found"}
        self.reply(200 if entries else 404, json.dumps(content).encode(), **link)

    def send_file(self, name, content):
        server = self.server
        server.requests.append(name)
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        headers = {"Content_Type": "text/html" if content.startswith(b"<html") else "application/octet-stream"}
        headers |= {"ETag": checksum(content)} if server.etags else {}
        headers |= {"Accept_Ranges": "bytes"} if server.ranges else {}
        headers |= {"Content_Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if wanted else {}
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)  # So `sent` follows the reader.
        self.reply(206 if wanted else 200, Content_Length=len(content) - start, **headers)
        stop = min(len(content), start + (server.drop_after or len(content)))
        for at in range(start, stop, 1 << 16):
            server.sent += self.wfile.write(content[at : min(at + (1 << 16), stop)])
        if stop < len(content):
            server.faults.append("dropped")


def checksum(content):
    return hashlib.sha1(content).hexdigest()

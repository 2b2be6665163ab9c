"""As much of the Hugging Face Hub as its client needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "owner/model"


class MockHub(ThreadingHTTPServer):
    """Serves one repository, from a folder."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.commit = "a" * 40
        self.gated = False
        self.knows_ranges = True
        self.stalls_on = None  # requests whose path holds this text wait for `resume`
        self.resume = threading.Event()
        self.paths = []  # of all requests
        self.downloads = []  # the names of files that were asked for whole

    def handle_error(self, request, client_address):
        """A client hangs up once it has read a header."""


def _digest(file):
    status = file.stat()
    return hashlib.sha1(f"{file.name} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def _send_file(self, name):
        hub, file = self.server, self.server.folder / name
        if hub.gated:
            return self._reply(401, X_Error_Code="GatedRepo")
        if not file.is_file():
            return self._reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.commit)
        if self.command == "HEAD":
            return self._reply(200, Content_Length=file.stat().st_size, ETag=_digest(file), X_Repo_Commit=hub.commit)
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            hub.downloads.append(name)
        if not (wanted and hub.knows_ranges):
            return self._reply(200, file.read_bytes())
        with file.open("rb") as stream:
            stream.seek(int(wanted[1]))
            return self._reply(206, stream.read(int(wanted[2]) + 1 - int(wanted[1])))

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.paths.append(path)
        if hub.stalls_on is not None and hub.stalls_on in path:
            hub.resume.wait()
        files = {file.relative_to(hub.folder).as_posix(): file for file in hub.folder.rglob("*") if file.is_file()}
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": _digest(f)} for n, f in files.items()]
            self._reply(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in files]
            self._reply(200, json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings}).encode())
        elif path.startswith(f"/{NAME}/resolve/"):
            self._send_file(path.split("/", 5)[5])
        else:
            self._reply(401, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET

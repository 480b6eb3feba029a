import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SERVED, NEWEST = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


class LaggingMirror(BaseHTTPRequestHandler):
    """It describes a commit whose files it does not have."""

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": SERVED} for name, data in FILES.items()
        ]
        body = {
            "/api/models/some/model/revision/main": json.dumps({"id": "some/model", "sha": NEWEST}).encode(),
            f"/api/models/some/model/tree/{SERVED}": json.dumps(listing).encode(),
            **{f"/some/model/resolve/{at}/{name}": FILES[name] for name in FILES for at in ("main", SERVED)},
        }.get(path, b"")
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", SERVED)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_files_come_from_the_commit_that_a_mirror_serves(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        printed = subprocess.check_output(
            [sys.executable, "-c", "from engine.models.files import *; print(*fetch_weights('some/model'))"],
            env=os.environ | hub | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"},
            text=True,
        )
        mirror.shutdown()
    weights = Path(printed.strip())
    assert (weights.parent.name, weights.read_bytes()) == (SERVED, b"weights")

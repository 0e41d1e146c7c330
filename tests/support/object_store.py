"""An S3 server on loopback that serves a folder, with a bucket for each folder in it. It serves plain HTTPS too."""

import contextlib
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

KEY_ID, SECRET = "dummy-key-id", "dummy-secret"
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "GCE_", "STORAGE_EMULATOR_", "TENSORSTORE_")


class ObjectStore(ThreadingHTTPServer):
    """`fault(method, path)` may wait, and may give the status and headers to answer with, or "cut" for half a reply."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, root, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root = Path(root)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []  # each with its method, path, bytes sent and Authorization header
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self, inherited):
        """Variables that point every kind of store at this server, with none of a developer's own credentials."""
        kept = {
            name: value
            for name, value in inherited.items()
            if not (name.startswith(_CLOUD_VARIABLES) or name.lower().endswith("_proxy"))
        }
        credentials = {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        return kept | credentials | {"AWS_ENDPOINT_URL": self.url, "STORAGE_EMULATOR_HOST": self.url}

    def fetched(self, part=""):
        return sorted({path for method, path, _, _ in self.requests if method == "GET" and part in path})

    def handle_error(self, request, client_address):
        """A client that gives up on a slow reply is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), parse_qs(url.query)
        fault = self.server.fault(self.command, path)
        if isinstance(fault, tuple):  # as S3 does, it repeats the credentials
            said = f"<Error><Code>Refused</Code><Message>{self.headers['Authorization']}</Message></Error>"
            return self._reply(path, *fault, said.encode())
        file = self.server.root / path.strip("/")
        if "list-type" in query:
            return self._reply(path, 200, {}, _listing(file, query.get("prefix", [""])[0]))
        if not file.is_file():
            return self._reply(path, 404, {}, b"<Error><Code>NoSuchKey</Code></Error>")
        body = file.read_bytes()
        headers, size = {"ETag": f'"{zlib.crc32(body):x}"'}, len(body)
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self._reply(path, 412, {}, b"")
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return self._reply(path, 200, headers, body, fault)
        start = int(span[1]) if span[1] else max(size - int(span[2]), 0)
        stop = min(int(span[2]) + 1, size) if span[1] and span[2] else size
        if start >= size:
            return self._reply(path, 416, {}, b"")
        return self._reply(
            path, 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, body[start:stop], fault
        )

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _reply(self, path, status, headers, body, fault=None):
        sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "cut" else body
        self.server.requests.append((self.command, path, len(sent), self.headers["Authorization"]))
        self.close_connection = fault == "cut"
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(sent)


def _listing(bucket, prefix):
    files = sorted((file.relative_to(bucket).as_posix(), file) for file in bucket.rglob("*") if file.is_file())
    items = "".join(
        f"<Contents><Key>{escape(key)}</Key><Size>{file.stat().st_size}</Size></Contents>"
        for key, file in files
        if key.startswith(prefix)
    )
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{items}</ListBucketResult>".encode()

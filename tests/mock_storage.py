"""A read-only object server on loopback that speaks enough of S3 and of plain HTTP, and injects faults."""

import re
import threading
from contextlib import contextmanager
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


class ObjectHandler(BaseHTTPRequestHandler):
    """Serves the files under `server.root`. `server.get_fault(method, path)` may return a status and an S3 code."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.command, unquote(url.path)))
        path = self.server.root / unquote(url.path).strip("/")
        if fault := self.server.get_fault(self.command, unquote(url.path)):
            self.send(fault[0], f"<Error><Code>{fault[1]}</Code><Message>Injected.</Message></Error>".encode())
        elif "list-type" in url.query:
            self.send_listing(path, {name: values[0] for name, values in parse_qs(url.query).items()})
        elif path.is_file():
            self.send_file(path.read_bytes())
        elif path.is_dir() and not self.server.is_s3:
            self.send_index_page(path, url.path)
        else:
            self.send(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def send_file(self, data):
        headers = {"Last-Modified": self.server.last_modified, "Content-Type": "application/octet-stream"}
        if self.server.is_s3:
            headers["ETag"] = f'"{md5(data).hexdigest()}"'
        if self.server.supports_ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            self.send(206, data[int(match[1]) : int(match[2]) + 1], headers)
        else:
            self.send(200, data, headers)

    def send_index_page(self, directory, url_path):
        if not url_path.endswith("/"):
            self.send(301, b"", {"Location": f"{url_path}/"})
            return
        names = ["?C=N;O=D", "../", *(child.name + "/" * child.is_dir() for child in directory.iterdir())]
        self.send(200, "".join(f'<a href="{name}">x</a>' for name in names).encode(), {"Content-Type": "text/html"})

    def send_listing(self, bucket, query):
        prefix, items = query.get("prefix", ""), set()
        for file in filter(lambda path: path.is_file(), bucket.rglob("*")):
            if not (key := str(file.relative_to(bucket))).startswith(prefix):
                continue
            if "delimiter" in query and "/" in key[len(prefix) :]:
                items.add(f"<CommonPrefixes><Prefix>{key[: key.index('/', len(prefix)) + 1]}</Prefix></CommonPrefixes>")
            else:
                fields = f"<Size>{file.stat().st_size}</Size><ETag>{md5(file.read_bytes()).hexdigest()}</ETag>"
                items.add(f"<Contents><Key>{escape(key)}</Key>{fields}</Contents>")
        self.send(200, f"<ListBucketResult>{''.join(sorted(items))}</ListBucketResult>".encode())

    def send(self, status, body, headers=None):
        self.send_response_only(status)
        for header in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serve_objects(root, is_s3):
    with ThreadingHTTPServer(("127.0.0.1", 0), ObjectHandler) as server:
        server.root, server.is_s3, server.supports_ranges, server.requests = root, is_s3, True, []
        server.get_fault, server.handle_error = lambda method, path: None, lambda *_: None
        server.last_modified, server.url = "Mon, 04 Jan 2027 10:00:00 GMT", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

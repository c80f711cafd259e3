"""moto's S3 server on loopback, behind a proxy that counts bytes, checks the key and injects faults."""

import contextlib
import http.client
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

KEY, SECRET = "testkey4711", "testsecret0815"


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _reply(self, status, headers, data, cut=False):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": headers.get("Content-Length", len(data))}.items():
            if name != "Connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if cut else data)
        self.close_connection = cut

    def _relay(self):
        server, body = self.server, self._body()
        server.headers = self.headers
        fault = server.fault(self.command, self.path)
        if KEY not in self.headers.get("Authorization", ""):  # moto would serve anyone.
            return self._reply(403, {}, b"")
        if isinstance(fault, int) and fault:
            return self._reply(fault, {}, b"")
        if fault == "drop":
            self.close_connection = True
            return None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.upstream)) as upstream:
            headers = {
                name: value
                for name, value in self.headers.items()
                if name.lower() not in ("transfer-encoding", "expect")
            }
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            data = answer.read()
        if fault == "flip":
            data = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        if callable(fault):
            data = fault(data)
            answer.headers.replace_header("Content-Length", str(len(data)))
        server.log.append((self.command, self.path, len(data)))
        self._reply(answer.status, dict(answer.getheaders()), data, fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *args):
        pass

    def uri(self, path, login=True):
        keys = f"{KEY}:{SECRET}@" if login else ""
        return f"s3://{keys}bucket/{path}?endpoint_override=127.0.0.1:{self.server_port}&scheme=http&region=us-east-1"

    def upload(self, folder, prefix):
        for path in folder.rglob("*.*"):
            self.client.put_object(Bucket="bucket", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())

    def keys(self, prefix):
        return {
            item["Key"]: item["Size"]
            for item in self.client.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])
            if not item["Key"].endswith("/")
        }

    def requests(self, prefix):
        return sum(path.startswith(f"/bucket/{prefix}") for _, path, _ in self.log)

    def fetched(self, prefix):
        return sum(size for method, path, size in self.log if method == "GET" and path.startswith(f"/bucket/{prefix}"))


@contextlib.contextmanager
def serve():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3_backends.reset()  # All servers of a process share their objects.
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    with Server(("127.0.0.1", 0), Proxy) as proxy:
        proxy.upstream, proxy.log, proxy.fault = moto.get_host_and_port()[1], [], lambda method, path: None
        address = f"http://127.0.0.1:{proxy.upstream}"
        proxy.client = boto3.client(
            "s3", "us-east-1", endpoint_url=address, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )
        proxy.client.create_bucket(Bucket="bucket")
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            moto.stop()

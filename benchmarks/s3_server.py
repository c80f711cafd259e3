"""A read-only S3 server on loopback, over a folder, with a cloud's latency and bandwidth. It counts what it serves.

It shares the cores with the readers, so it does as little as it can: it checks no signature.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import functools
import json
import mmap
import os
import re
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

LATENCY = 0.025
BYTES_A_SECOND = 90e6  # for each connection

_CHUNK = 1 << 18
_RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)
_MODIFIED = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT"


class _Bucket:
    def __init__(self, root: Path) -> None:
        self.root, self.requests, self.bytes = root, 0, 0
        self.index_bytes = 0  # of stores' manifests, indexes and plans
        self.sizes = {str(p.relative_to(root)): p.stat().st_size for p in root.rglob("*") if p.is_file()}
        self.keys = sorted(self.sizes)

    @functools.cache  # noqa: B019
    def data(self, key: str) -> memoryview:
        if not self.sizes[key]:
            return memoryview(b"")
        with open(self.root / key, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))

    def listing(self, query: dict[str, str]) -> bytes:
        prefix, most = query.get("prefix", ""), int(query.get("max-keys", 1000))
        at, entries = int(query.get("continuation-token", bisect.bisect_left(self.keys, prefix))), list[str]()
        while at < len(self.keys) and (key := self.keys[at]).startswith(prefix) and len(entries) < most:
            if query.get("delimiter") and (cut := key.find("/", len(prefix))) >= 0:
                entries.append(f"<CommonPrefixes><Prefix>{escape(key[: cut + 1])}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(self.keys, key[:cut] + "0")
                continue
            entries.append(
                f"<Contents><Key>{escape(key)}</Key><Size>{self.sizes[key]}</Size><ETag>&quot;{self.sizes[key]}&quot;"
                "</ETag><LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            )
            at += 1
        more = at < len(self.keys) and self.keys[at].startswith(prefix)
        token = f"<NextContinuationToken>{at}</NextContinuationToken>" * more
        head = f"<IsTruncated>{str(more).lower()}</IsTruncated><KeyCount>{len(entries)}</KeyCount>{token}"
        return f"<ListBucketResult>{head}{''.join(entries)}</ListBucketResult>".encode()

    def answer(self, request: bytes) -> tuple[bytes, Any]:
        method, target, _ = request[: request.index(b"\r\n")].decode().split()
        path, _, query = target.partition("?")
        key, status, headers = urllib.parse.unquote(path).removeprefix("/bucket").lstrip("/"), "200 OK", ""
        body: Any = b""
        if path == "/counts":
            body = json.dumps(
                {"requests": self.requests, "bytes": self.bytes, "index bytes": self.index_bytes}
            ).encode()
        elif key in self.sizes:
            body, size = self.data(key), self.sizes[key]
            headers = f'ETag: "{size}"\r\n{_MODIFIED}\r\n'
            if wanted := _RANGE.search(request):
                first, last = int(wanted[1]), min(size - 1, int(wanted[2] or size))
                body, status = body[first : last + 1], "206 Partial Content"
                headers += f"Content-Range: bytes {first}-{last}/{size}\r\n"
        elif not key:
            body = self.listing(dict(urllib.parse.parse_qsl(query)))
        else:
            status = "404 Not Found"
        head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode()
        body = b"" if method == "HEAD" else body
        if path != "/counts":
            self.requests, self.bytes = self.requests + 1, self.bytes + len(body)
            self.index_bytes += len(body) * ("/index/" in key or key.endswith("manifest.json"))
        return head, body


class _Connection(asyncio.Protocol):
    def __init__(self, bucket: _Bucket) -> None:
        self._bucket, self._received, self._loop = bucket, b"", asyncio.get_running_loop()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._received.endswith(b"\r\n\r\n"):
            (head, body), self._received = self._bucket.answer(self._received), b""
            self._schedule(self._loop.time() + LATENCY, head, body)

    def _schedule(self, due: float, head: bytes, body: Any) -> None:
        due += min(len(body), _CHUNK) / BYTES_A_SECOND
        self._loop.call_at(due, self._send, due, head, body)

    def _send(self, due: float, head: bytes, body: Any) -> None:
        if not self._transport.is_closing():
            for data in (head + body,) if len(body) < 1 << 14 else (head, body[:_CHUNK]):
                self._transport.write(data)
            if len(body) > _CHUNK:
                self._schedule(due, b"", body[_CHUNK:])


async def _run(root: Path, port: int) -> None:
    bucket = _Bucket(root)
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    server = await asyncio.get_running_loop().create_server(lambda: _Connection(bucket), sock=listener, backlog=4096)
    print(listener.getsockname()[1], flush=True)
    await server.serve_forever()


@contextlib.contextmanager
def serving(root: Path, port: int = 0) -> Iterator[int]:
    """The port of a server, in a process of its own, whose one bucket `bucket` holds the files now under `root`."""
    with subprocess.Popen([sys.executable, __file__, root, str(port)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline())
        finally:
            process.kill()


def uri(port: int, path: str) -> str:
    return f"s3://key:secret@bucket/{path}?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"


def counts(port: int) -> dict[str, int]:
    return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/counts"))


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(_run(Path(os.path.abspath(sys.argv[1])), int(sys.argv[2])))

"""What the storage benchmark compares with. Each gives endless batches `[256, 1024]` of float32."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import os
import random
import tarfile
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import s3_server
from benchmarks.data import once

BATCH, ROW_BYTES = 256, 4096

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def _shards(raw: Path) -> Iterator[np.ndarray]:
    import torch

    return (half for path in sorted(raw.glob("*.pt")) for half in np.split(torch.load(path)["x"].numpy(), 2))


def to_litdata(raw: Path, out: Path) -> None:
    from litdata.streaming import Cache

    cache = Cache(str(out), chunk_bytes="16MB")
    for number, row in enumerate(itertools.chain.from_iterable(_shards(raw))):
        cache[number] = row
    cache.done()
    cache.merge()


def convert(raw: Path, scratch: Path) -> None:
    """Each peer's own format."""

    def to_tars(out: Path) -> None:
        import io

        for number, rows in enumerate(_shards(raw)):
            with tarfile.open(out / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
                for at, row in enumerate(rows):
                    (member := tarfile.TarInfo(f"{number}-{at}.bin")).size = ROW_BYTES
                    archive.addfile(member, io.BytesIO(row.tobytes()))

    for library, fill in (("litdata", functools.partial(to_litdata, raw)), ("webdataset", to_tars)):
        if importlib.util.find_spec(library):
            once(scratch / "bucket" / library, fill)


def _obstore(port: int) -> Callable[[str, int, int], Any]:
    from obstore.store import S3Store

    keys = {"access_key_id": "key", "secret_access_key": "secret", "region": "us-east-1"}
    store = S3Store("bucket", endpoint=f"http://127.0.0.1:{port}", client_options={"allow_http": True}, **keys)  # type: ignore[arg-type]
    return lambda path, start, length: store.get_range(path, start=start, length=length)


def _pyarrow(port: int) -> Callable[[str, int, int], Any]:
    """It keeps its files open, since opening one costs a request."""
    import pyarrow.fs

    opened = functools.cache(pyarrow.fs.FileSystem.from_uri(s3_server.uri(port, ""))[0].open_input_file)
    return lambda path, start, length: opened(f"bucket/{path}").read_at(length, start)


def bare(port: int, root: str, run: int, client: str = "obstore") -> Iterator[Any]:
    """64 threads that make one ranged request for each run. It checks nothing, and keeps no order."""
    read = {"obstore": _obstore, "pyarrow": _pyarrow}[client](port)
    shards = json.loads(Path(root, "dense", "manifest.json").read_text())["shards"]

    def fetch() -> Any:
        shard = random.choice(shards)
        start = random.randrange(shard["bytes"] - run * ROW_BYTES)
        return read(f"dense/{shard['file']}", start, run * ROW_BYTES)

    threads, sent = ThreadPoolExecutor(64), deque[Future[Any]]()
    while True:
        sent.extend(threads.submit(fetch) for _ in range(128 + BATCH // run - len(sent)))
        yield np.frombuffer(bytearray().join(sent.popleft().result() for _ in range(BATCH // run)), "f4").reshape(
            BATCH, -1
        )


def litdata(port: int, workers: int) -> Iterator[Any]:
    """It shuffles the chunks, deals them to workers, and shuffles within each. It keeps each chunk on the disk."""
    import litdata

    from benchmarks.peers import forever

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no keyword for that.
    endpoint = f"http://127.0.0.1:{port}"
    os.environ.update(
        AWS_ACCESS_KEY_ID="key",
        AWS_SECRET_ACCESS_KEY="secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=endpoint,
    )
    with tempfile.TemporaryDirectory() as cache:
        dataset = litdata.StreamingDataset("s3://bucket/litdata", cache, shuffle=True)
        loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers, persistent_workers=True)
        yield from forever(lambda: loader)


def _batch_of(samples: list[dict[str, Any]]) -> np.ndarray:
    return np.frombuffer(bytearray().join(sample["bin"] for sample in samples), "f4").reshape(len(samples), -1)


def webdataset(port: int, workers: int) -> Iterator[Any]:
    """It draws whole shards at random, and mixes each worker's rows in a buffer of 5,000."""
    import webdataset as wds
    from torch.utils.data import DataLoader

    urls = f"http://127.0.0.1:{port}/bucket/webdataset/{{0..31}}.tar"
    dataset = (
        wds.WebDataset(urls, resampled=True, shardshuffle=False).shuffle(5000).batched(BATCH, collation_fn=_batch_of)
    )
    return iter(DataLoader(dataset, batch_size=None, num_workers=workers))

"""S3 and GCS through obstore, and choosing the library for a file system."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import pickle
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import pyarrow.fs as pafs

from raydata_loaders.files.objects import Changed, FsspecObjects, Objects, Stat, is_fsspec, mark_of
from raydata_loaders.keys import settings_of

T = TypeVar("T")

_NO_IDENTITY = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|decode service account")
_PAGE_RETRIES = 5
_OTHER_PARTITIONS = ("cn-", "us-iso", "eu-iso", "eusc-")  # Their hosts do not end in amazonaws.com.
_IDENTITIES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_")


class BucketObjects(Objects):
    """A read is one request and tells the ETag, and any number can be in flight. pyarrow allows 25, and no ETag.

    What obstore cannot do is left to pyarrow.
    """

    def __init__(self, filesystem: pafs.FileSystem) -> None:
        super().__init__(filesystem)
        self._kind, self._config = filesystem.type_name, _config(filesystem)
        self._plain = Objects(filesystem)
        self._has_identity: bool | None = None  # whether obstore finds credentials that it can use

    def __reduce__(self) -> tuple[Any, ...]:
        return self._plain.__reduce__() if self._has_identity is False else super().__reduce__()

    def here(self) -> Objects:
        """In a forked child obstore hangs, and breaks its parent's too. pyarrow works, on new connections."""
        return self if _obstore_process() == os.getpid() else _unshared(pickle.dumps(self.filesystem), os.getpid())

    def identity(self) -> str:
        return ""  # ETags tell two servers' objects apart, so another address of the same one needs no new scan.

    def _either(self, path: str, ours: Callable[[Any, str], T], theirs: Callable[[], T], retries: int = 0) -> T:
        """`ours(client, key)`, whose errors become `OSError`, or else `theirs()`."""
        from obstore import exceptions

        bucket, _, key = path.partition("/")
        if self._has_identity is not False and not bucket.endswith("--x-s3"):  # S3 Express has sessions.
            try:
                answer = ours(_client(self._kind, bucket, self._config, retries), key)
                self._has_identity = True
                return answer
            except (ValueError, exceptions.InvalidPathError):  # One key such as "a//b" fails a whole listing.
                pass
            except (exceptions.BaseError, FileNotFoundError) as error:
                text = str(error).partition("\n\nDebug source")[0].strip()
                if self._has_identity or not _NO_IDENTITY.search(text):
                    raise (FileNotFoundError if "404 Not Found" in text else OSError)(text) from None
                self._has_identity = False
        try:
            return theirs()
        except ValueError as error:
            raise NotADirectoryError(f"{error}. Rename the object") from None

    def _meta(self, meta: Mapping[str, Any]) -> Stat:
        # Some servers list an ETag without the quotes that its header has, and a proxy may weaken it.
        tag = meta["e_tag"] and '"{}"'.format(meta["e_tag"].removeprefix("W/").strip('"'))
        return Stat(meta["size"], int(meta["last_modified"].timestamp()), mark_of(tag or None))

    def stat(self, path: str) -> Stat | None:
        def head(client: Any, key: str) -> Stat | None:
            return self._meta(client.head(key)) if key else None

        with contextlib.suppress(FileNotFoundError):
            return self._either(path, head, lambda: self._plain.stat(path))
        return None

    def is_folder(self, path: str) -> bool:
        def lists_any(client: Any, key: str) -> bool:
            from obstore.exceptions import InvalidPathError

            pages = client.list(key or None, chunk_size=1)
            try:
                return any(True for _ in pages)
            except InvalidPathError:  # It has a key, if an odd one.
                return True

        with contextlib.suppress(FileNotFoundError):
            return self._either(path, lists_any, lambda: self._plain.is_folder(path))
        return False

    def files(self, folder: str) -> dict[str, Stat]:
        def listed(client: Any, key: str) -> dict[str, Stat]:
            bucket, pages = folder.partition("/")[0], client.list(key or None, chunk_size=1000)
            found = {f"{bucket}/{meta['path']}": self._meta(meta) for page in pages for meta in page}
            # obstore lists the empty object that marks a folder as a file of that name.
            folders = {folder, *map(posixpath.dirname, found)}
            return {path: stat for path, stat in found.items() if stat.size or path not in folders}

        # Only obstore can ask for a page again, without starting over.
        return self._either(folder, listed, lambda: self._plain.files(folder), _PAGE_RETRIES)

    def get(self, path: str, offset: int, size: int | None, expected: Stat | None) -> Any:
        def read(client: Any, key: str) -> Any:
            wanted = {"offset": offset} if size is None else (offset, offset + size)
            result = client.get(key, options={"range": wanted} if offset or size else None)
            if expected and not self._meta(result.meta).fits(expected):
                raise Changed
            return result.bytes()

        try:
            return self._either(path, read, lambda: self._plain.get(path, offset, size, expected))
        except OSError as error:
            if not re.search("Range Not Satisfiable|Wanted range", str(error), re.IGNORECASE):
                raise
        if expected:
            raise Changed
        return b""


@functools.cache
def _obstore_process() -> int:
    return os.getpid()


@functools.cache
def _unshared(filesystem: bytes, process: int) -> Objects:
    return Objects(pickle.loads(filesystem))


@functools.cache
def _client(kind: str, bucket: str, config: tuple[tuple[str, Any], ...], retries: int) -> Any:
    from obstore.store import GCSStore, S3Store

    # obstore adds the environment's session token to keys in its settings, and none to those of a provider.
    settings = dict(config)
    keys = {name: settings.pop(name, None) for name in ("access_key_id", "secret_access_key", "token")}
    store: Any = S3Store if kind == "s3" else GCSStore
    return store(
        bucket,
        config=settings,
        credential_provider=functools.partial(dict, keys, expires_at=None) if any(keys.values()) else None,
        client_options={"allow_http": True, "timeout": "600s", "read_timeout": "30s"},
        retry_config={"max_retries": retries, "backoff": {"max_backoff": datetime.timedelta(seconds=1)}},
    )


def _config(filesystem: pafs.FileSystem) -> tuple[tuple[str, Any], ...]:
    """pyarrow's settings under obstore's names. obstore takes from the environment what is left out here."""
    given = settings_of(filesystem)
    endpoint = given.get("endpoint_override")
    endpoint = endpoint and (endpoint if "://" in endpoint else f"{given.get('scheme') or 'https'}://{endpoint}")
    # With a token, even one that is never sent, obstore does not look for the default credentials.
    config = {"base_url": endpoint, "token": "unsent" if given["anonymous"] else given.get("access_token")}
    if filesystem.type_name == "s3":
        config = {
            "endpoint": endpoint,
            "aws_endpoint_url_s3": endpoint,
            "region": filesystem.region,
            "virtual_hosted_style_request": False,
            "access_key_id": given.get("access_key"),
            "secret_access_key": given.get("secret_key"),
            "token": given.get("session_token"),
        }
    config["skip_signature"] = bool(given["anonymous"])
    return tuple((name, value) for name, value in config.items() if value not in (None, ""))


def _needs_vendor_sdk(given: Mapping[str, Any]) -> bool:
    """obstore takes none of these settings, reads no AWS profile, and cannot be kept from asking for a node's role."""
    settings = ("role_arn", "tls_ca_file_path", "force_virtual_addressing", "target_service_account")
    if any(map(given.get, settings)) or (given.get("proxy_options") or {}).get("host"):
        return True
    if (given.get("region") or "").startswith(_OTHER_PARTITIONS) and not given.get("endpoint_override"):
        return True
    if "access_key" not in given or given["access_key"] or given["anonymous"]:
        return False
    named = any(map(os.environ.get, ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")))
    at_home = any(os.path.exists(os.path.expanduser(f"~/.aws/{name}")) for name in ("credentials", "config"))
    no_role = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return named or at_home or (no_role and not any(name.startswith(_IDENTITIES) for name in os.environ))


def objects_of(filesystem: pafs.FileSystem) -> Objects:
    if is_fsspec(filesystem):
        return FsspecObjects(filesystem)
    given = settings_of(filesystem)
    return BucketObjects(filesystem) if given and not _needs_vendor_sdk(given) else Objects(filesystem)

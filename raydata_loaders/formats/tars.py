"""WebDataset: tar files in which a sample is a run of adjacent members whose names agree up to a dot."""

from __future__ import annotations

import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raydata_loaders.errors import BadData
from raydata_loaders.files.compression import codec_of
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.streams import Stretch
from raydata_loaders.options import Limits

# A compressed one is listed so that it is refused by name, not passed over.
ENDINGS = (".tar", ".tar.gz", ".tgz")

_AHEAD_BYTES = 1 << 14
_END_BYTES = 1 << 16


def is_tar(name: str) -> bool:
    return name.lower().endswith(ENDINGS)


class TarMember(NamedTuple):
    """A link has the size -1."""

    name: str
    offset: int
    size: int


class Sample(NamedTuple):
    """The member that has the payload, such as a clip, and the other members by their endings, in lower case."""

    main: TarMember
    others: dict[str, TarMember]
    ambiguous: bool = False  # Its key occurs several times, and the order does not show which members belong together.


class _Headers(Stretch):
    """`tarfile` reads a long name whole, whatever size it claims. This refuses one that is over the limit."""

    def __init__(self, file: File, limits: Limits) -> None:
        super().__init__(file, ahead=_AHEAD_BYTES)
        self._limits = limits
        self.header_bytes = 0

    def read(self, size: int = -1) -> bytes:
        self.header_bytes += size
        self._limits.check("line_length", self.header_bytes - 4 * tarfile.BLOCKSIZE, "the header of a member")
        return super().read(size)


class Tar:
    def __init__(self, file: File, limits: Limits) -> None:
        self._stretch = _Headers(file, limits)
        self._limits = limits

    def _members(self) -> Iterator[TarMember]:
        stretch = self._stretch
        if codec_of(stretch.get(0, 16)):
            raise BadData("it is compressed, so its members cannot be read in place", "Unpack it to a plain .tar")
        with (
            stretch.parsed(),
            parsing("a tar file", file=stretch.file),
            tarfile.open(fileobj=stretch, mode="r:") as tar,
        ):
            for info in tar:
                stretch.header_bytes = 0
                hidden = posixpath.basename(info.name).startswith(".") or "__MACOSX/" in info.name
                if not info.isdir() and not hidden:
                    yield TarMember(info.name, info.offset_data, info.size if info.isfile() and not info.sparse else -1)
            # Python takes a header that is damaged or missing for the end.
            rest = stretch.get(tar.offset, _END_BYTES)
        if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
            raise BadData(f"it is cut short, damaged or joined to another at byte {tar.offset:,}")

    def begins_with(self, endings: Sequence[str]) -> bool:
        """Whether one of its first few members has one of `endings`."""
        return any(each.name.lower().endswith(tuple(endings)) for each in itertools.islice(self._members(), 16))

    def samples(self, endings: Sequence[str]) -> list[Sample]:
        """One for each member that has one of `endings`, in any case, in the order of the file."""
        samples = (each for runs in _runs_by_key(self._members()) for each in _of_key(runs, tuple(endings)))
        return sorted(samples, key=lambda sample: sample.main.offset)

    def _text(self, member: TarMember) -> str:
        self._limits.check("line_length", member.size, f"the size of {member.name}")
        return self._stretch.get(member.offset, max(0, member.size)).decode("utf-8-sig").strip()

    def record(self, sample: Sample, wanted: Sequence[str]) -> dict[str, Any]:
        """The keys of its JSON, and the text of the members whose endings are `wanted`. A bad one raises `BadData`."""
        members = {ending: each for ending, each in sample.others.items() if ending == "json" or ending in wanted}
        for member in (sample.main, *members.values()):
            if member.size < 0:
                raise BadData(f"{member.name} is a link, not a file", "Pack it again, with tar --dereference")
        if sample.ambiguous:
            problem = f"several members have the key of {sample.main.name}, and their order does not pair them"
            raise BadData(problem, "Pack it again, with each sample's members side by side")
        with parsing("UTF-8 text or JSON", "Mend the sample"):
            texts = {ending: self._text(member) for ending, member in members.items()}
            notes = json.loads(texts.pop("json", "{}"))
        return {**(notes if isinstance(notes, dict) else {}), **texts}


def _keys(name: str) -> tuple[str, str]:
    """The name up to its last dot, where most writers end a key, and up to its first, where WebDataset does."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + (base.rpartition(".")[0] or base), folder + slash + base.partition(".")[0]


def twins(samples: Sequence[Sample]) -> Iterator[tuple[str, str]]:
    """The names of two payloads that share their other members or, if they have none, their key."""
    stems = {_keys(sample.main.name)[0] for sample in samples}
    firsts: dict[Any, str] = {}
    for main, others, _ in samples:
        stem, key = _keys(main.name)
        shared = tuple(others.values()) or (key if key in stems else stem)
        if (first := firsts.setdefault(shared, main.name)) != main.name:
            yield first, main.name


def _runs_by_key(members: Iterator[TarMember]) -> list[list[list[TarMember]]]:
    """For each key, its runs of adjacent members. A name that comes again begins another run."""
    by_key: dict[str, list[list[TarMember]]] = {}
    for key, adjacent in itertools.groupby(members, lambda member: _keys(member.name)[1]):
        runs: list[dict[str, TarMember]] = [{}]
        for member in adjacent:
            if member.name in runs[-1]:
                runs.append({})
            runs[-1][member.name] = member
        by_key.setdefault(key, []).extend(list(run.values()) for run in runs)
    return list(by_key.values())


def _of_key(runs: list[list[TarMember]], endings: tuple[str, ...]) -> list[Sample]:
    members = list(itertools.chain(*runs))
    names = {_keys(each.name)[0] if each.name.lower().endswith(endings) else each.name for each in members}
    if len(names) == len(members):
        # Nothing comes twice, so the order does not matter. `tar` packs a folder in any order.
        return _of_run(members, endings)
    samples = [_of_run(run, endings) for run in runs]
    return [sample._replace(ambiguous=not all(samples)) for sample in itertools.chain(*samples)]


def _of_run(members: list[TarMember], endings: tuple[str, ...]) -> list[Sample]:
    mains: list[TarMember] = []
    others: dict[str, dict[str, TarMember]] = {}
    for member in members:
        if member.name.lower().endswith(endings):
            mains.append(member)
            continue
        for key in _keys(member.name):
            others.setdefault(key, {})[member.name[len(key) + 1 :].lower()] = member
    return [Sample(main, next(filter(None, map(others.get, _keys(main.name))), {})) for main in mains]

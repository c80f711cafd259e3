"""Which files hold documents, and whether each is a whole text, a table or a token file."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Sequence

from raydata_loaders.errors import LoaderError
from raydata_loaders.files import compression
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.files.location import Location, Stat
from raydata_loaders.formats import dialect as dialects
from raydata_loaders.formats import folders
from raydata_loaders.formats.dialect import Dialect, ending_of
from raydata_loaders.kinds.tokens import token_files
from raydata_loaders.kinds.tokens.scan import Keywords

_TEXT_ENDINGS = """
    txt md rst tex html css py pyi c h cc cpp hpp cu cs java kt scala go rs swift js jsx ts tsx rb php pl lua r jl hs ml
    sh sql
"""
TEXTS = tuple(f".{ending}{packing}" for ending in _TEXT_ENDINGS.split() for packing in ("", *compression.ENDINGS))
TABLES = tuple(ending for ending in dialects.EXTENSIONS if not ending.startswith(".txt"))
_INDEX = ".idx"
ENDINGS = tuple(sorted({*token_files.EXTENSIONS, _INDEX, *dialects.EXTENSIONS, *TEXTS}, key=lambda it: it.count(".")))
_FEW_FILES = 16


def is_table(name: str, dialect: Dialect) -> bool:
    return dialect.format_of(name) != "txt" or dialect.delimiter is not None


def is_columnar(name: str, dialect: Dialect) -> bool:
    return dialect.format_of(name) in ("parquet", "arrow")


def is_source(name: str) -> bool:
    """Whether it is code or a page, whose name says nothing of the parts of a dataset."""
    return name.lower().endswith(TEXTS) and ending_of(name) != ".txt"


def is_token_file(name: str, dtype: str | None) -> bool:
    """With `dtype=`, so is a file of any ending that means nothing else."""
    return ending_of(name) in token_files.EXTENSIONS or (dtype is not None and not name.lower().endswith(ENDINGS))


def _bin_of(root: Location) -> Location:
    """Megatron's users name a pair by its `.idx`, or by what the two names have in common."""
    if root.name.endswith(_INDEX):
        return root.with_path(root.path.removesuffix(_INDEX) + ".bin")
    if root.name.lower().endswith(ENDINGS) or root.is_folder() or root.stat():
        return root
    return root.with_path(f"{root.path}.bin") if root.with_path(root.path + _INDEX).stat() else root


def _only(listing: Listing, kept: Sequence[int]) -> Listing:
    return dataclasses.replace(listing, names=[listing.names[at] for at in kept], stats=listing.stats[list(kept)])


def _indexes(listing: Listing, bins: Sequence[str]) -> dict[str, File]:
    """The `.idx` beside each of `bins` that has one, whether or not it was listed."""
    stats: dict[str, Stat | None] = {}
    wanted = [name.removesuffix(".bin") + _INDEX for name in bins]
    if listing.base.remote and len(wanted) > _FEW_FILES:
        for folder in set(map(posixpath.dirname, wanted)):
            found = (listing.base / folder if folder else listing.base).files(recursive=False)
            stats |= {posixpath.join(folder, name): stat for name, stat in found.items()}
    else:
        stats = {name: (listing.base / name).stat() for name in wanted}
    pairs = zip(bins, wanted, strict=True)
    return {name: File.at(listing.base, index, stat) for name, index in pairs if (stat := stats.get(index))}


def _texts_or_tables(roots: Sequence[Location], listing: Listing, dialect: Dialect) -> Listing:
    """Among whole texts, a README or a folder such as `_vendor` is as good as any other. Among tables it is not."""
    if not any(is_table(name, dialect) for name in listing.names):
        return listing
    return folders.only_data(roots, listing, lambda name: not is_table(name, dialect))


def list_documents(roots: Sequence[Location], given: Keywords) -> tuple[Listing, dict[str, File] | None]:
    """The files. If they are token files, also the `.idx` of each that has one."""
    roots = list(map(_bin_of, roots))
    in_columns = given.masked or given.text != "text"
    tables = dialects.EXTENSIONS if given.dialect.format or given.dialect.delimiter else TABLES
    listing = folders.list_tables(roots, tables if in_columns else ENDINGS)
    names = listing.names
    tokens = [at for at, name in enumerate(names) if is_token_file(name, given.dtype)]
    others = [at for at, name in enumerate(names) if not is_token_file(name, given.dtype) and not name.endswith(_INDEX)]
    if not tokens and others:
        if given.dtype:
            raise LoaderError(
                f"{listing.base / names[others[0]]}: dtype= is for token files, and this is text. Drop it."
            )
        if given.eos_first is not None:
            raise LoaderError(
                f"{listing.base / names[others[0]]}: eos_first= is for token files, and this is text. Drop it."
            )
        return _texts_or_tables(roots, _only(listing, others), given.dialect), None
    bins = {names[at] for at in tokens if names[at].endswith(".bin")}
    for name in names:
        if name.endswith(_INDEX) and name.removesuffix(_INDEX) + ".bin" not in bins:
            raise LoaderError(f"{listing.base / name}: its .bin is missing. Restore that, or move this file away.")
    first = names[tokens[0]]
    if in_columns:
        raise LoaderError(f"{listing.base / first}: a token file has no columns. Drop text=, prompt= and messages=.")
    if others and not given.dtype:
        raise LoaderError(
            f"{listing.base} has token files, such as {first}, and texts, such as {names[others[0]]}. Name one kind "
            f"with a glob, such as {folders.of_its_kind(listing.base, first)!r}. To train on both, make a loader of "
            "each and mix them."
        )
    return _only(listing, tokens), _indexes(listing, sorted(bins))

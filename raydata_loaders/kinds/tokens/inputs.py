"""Which files hold documents, and whether each is a whole text, a table or a token file."""

from __future__ import annotations

from collections.abc import Sequence

from raydata_loaders.columns.named_files import files_at
from raydata_loaders.errors import LoaderError
from raydata_loaders.files import compression
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.files.location import Location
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


def _indexes(listing: Listing, bins: Sequence[str], in_flight: int) -> dict[str, File]:
    """The `.idx` beside each of `bins` that has one, whether or not it was listed."""
    wanted = [name.removesuffix(".bin") + _INDEX for name in bins]
    return {name: file for name, file in zip(bins, files_at(listing.base, wanted, in_flight), strict=True) if file}


def _texts_or_tables(roots: Sequence[Location], listing: Listing, dialect: Dialect) -> Listing:
    """Among whole texts, a README or a folder such as `_vendor` is as good as any other. Among tables it is not."""
    if not any(is_table(name, dialect) for name in listing.names):
        if dialect.names:
            raise LoaderError(
                f"{listing.base / listing.names[0]}: as plain text it is one document, and has no columns for names=. "
                'Drop that, or pass format="tsv" to make each line a row.'
            )
        return listing
    return folders.only_data(roots, listing, lambda name: not is_table(name, dialect))


def list_documents(
    roots: Sequence[Location], given: Keywords, in_flight: int
) -> tuple[Listing, dict[str, File] | None]:
    """The files. If they are token files, also the `.idx` of each that has one."""
    roots = list(map(_bin_of, roots))
    in_columns = given.masked or given.text != "text"
    tables = dialects.EXTENSIONS if given.dialect.format or given.dialect.delimiter else TABLES
    listing = folders.list_tables(roots, tables if in_columns else ENDINGS)
    tokens = listing.where(lambda name: is_token_file(name, given.dtype))
    others = listing.where(lambda name: not is_token_file(name, given.dtype) and not name.endswith(_INDEX))
    if not tokens.names and others.names:
        for keyword, value in {"dtype": given.dtype, "eos_first": given.eos_first}.items():
            if value is not None:
                text = listing.base / others.names[0]
                raise LoaderError(f"{text}: {keyword}= is for token files, and this is text. Drop it.")
        return _texts_or_tables(roots, others, given.dialect), None
    bins = {name for name in tokens.names if name.endswith(".bin")}
    for name in listing.names:
        if name.endswith(_INDEX) and name.removesuffix(_INDEX) + ".bin" not in bins:
            raise LoaderError(f"{listing.base / name}: its .bin is missing. Restore that, or move this file away.")
    first = tokens.names[0]
    if in_columns:
        raise LoaderError(f"{listing.base / first}: a token file has no columns. Drop text=, prompt= and messages=.")
    if others.names and not given.dtype:
        raise LoaderError(
            f"{listing.base} has token files, such as {first}, and texts, such as {others.names[0]}. Name one kind "
            f"with a glob, such as {folders.of_its_kind(listing.base, first)!r}. To train on both, make a loader of "
            "each and mix them."
        )
    return tokens, _indexes(listing, sorted(bins), in_flight)

"""Documents for language models, tokenized once and packed into rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Unpack

from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.selection import Selection
from raydata_loaders.columns.in_memory import is_in_memory, spill_corpus
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Paths, resolve_all
from raydata_loaders.formats.dialect import Dialect, DialectKeywords
from raydata_loaders.formats.held_out import refuse_held_out
from raydata_loaders.formats.names import find_column
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.metadata import Beside
from raydata_loaders.kinds.tokens import inputs
from raydata_loaders.kinds.tokens.chats import TRAIN_ON, Chats
from raydata_loaders.kinds.tokens.file_scan import FileScanner
from raydata_loaders.kinds.tokens.masks import mask_names, masks_nothing
from raydata_loaders.kinds.tokens.messages import BESIDE, storable
from raydata_loaders.kinds.tokens.reader import TokenReader
from raydata_loaders.kinds.tokens.scan import Keywords
from raydata_loaders.kinds.tokens.text_scan import TextScanner
from raydata_loaders.loader import Loader
from raydata_loaders.options import (
    LoaderKeywords,
    Options,
    ReaderKeywords,
    check_choice,
    check_int,
    shared,
    shared_by_datasets,
    strings,
)
from raydata_loaders.plan.packing import PACKINGS
from raydata_loaders.recipes.routes import as_dataset, subset_of
from raydata_loaders.runtime.catalogs import scan, store_among
from raydata_loaders.transforms.tokenizer import Tokenizer, end_token

if TYPE_CHECKING:
    from ray.data import Dataset


class TokenKeywords(DialectKeywords, total=False):
    text: str
    prompt: str | Sequence[str] | None
    messages: str | None
    train_on: str
    packing: str
    dtype: Any
    eos: int | str | None
    eos_first: bool | None
    lists_as_text: bool


class TokenLoaderKeywords(TokenKeywords, LoaderKeywords):
    pass


class TokenReaderKeywords(TokenKeywords, ReaderKeywords):
    pass


def _packing(keywords: TokenKeywords) -> str:
    packing = keywords.get("packing", "best_fit")
    check_choice("packing", packing, tuple(PACKINGS))
    return packing


def _dtype(dtype: Any) -> str:
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        found = None
    if found is None or found.kind not in "iu" or not found.isnative:
        raise LoaderError(f'dtype={dtype!r} is no type of token ids. Pass little-endian integers, such as "uint16".')
    return found.name


def _keywords(tokenizer: Any, keywords: TokenKeywords) -> Keywords:
    dialect = Dialect.among(keywords)
    text = keywords.get("text", "text")
    prompt = strings("prompt", keywords.get("prompt") or ())
    messages = keywords.get("messages")
    train_on = keywords.get("train_on", "assistant")
    check_choice("train_on", train_on, TRAIN_ON)
    eos_first = keywords.get("eos_first")
    check_choice("eos_first", eos_first, (None, True, False))
    lists_as_text = keywords.get("lists_as_text", False)
    check_choice("lists_as_text", lists_as_text, (True, False))
    for name, column in {"text": text, "messages": messages}.items():
        if not isinstance(column, str) and (column is not None or name == "text"):
            raise TypeError(f"{name} must be the name of one column, not {column!r}")
    if messages is not None and (prompt or text != "text"):
        raise LoaderError("messages= names whole chats. Drop text= and prompt=, or else drop messages=.")
    if train_on == "last" and messages is None:
        raise LoaderError('train_on="last" picks a turn of a chat. Name the column of chats with messages=.')
    if text in prompt:
        raise LoaderError(f"prompt= and text= both name {text!r}. Pass text= the column with the answers.")
    if len(set(prompt)) < len(prompt):
        raise LoaderError(f"prompt={list(prompt)} names a column twice. Name each once.")
    own = None if tokenizer is None else Tokenizer(tokenizer)
    eos = end_token(keywords.get("eos"), own)
    chats = None if messages is None else Chats(tokenizer, train_on, eos, keywords.get("eos") is not None)
    dtype = None if keywords.get("dtype") is None else _dtype(keywords["dtype"])
    return Keywords(text, prompt, messages, dialect, dtype, own, chats, eos, train_on, eos_first, lists_as_text)


def _columns_in_memory(data: Any, given: Keywords) -> tuple[Any, list[str]]:
    """The data to write to the cache, and its columns. States hold a hash of those, so they are no more than needed."""
    names = [*given.prompt, given.messages or given.text]
    keys = list(data) if isinstance(data, Mapping) else []

    def column(name: str) -> Any:
        at = find_column(name, list(map(str, keys)))
        return None if at is None else data[keys[at]]

    if (own := column(names[-1])) is None:
        return data, names
    beside = BESIDE if given.messages else mask_names(given.train_on)
    others = {name: column(name) for name in beside if name not in names}
    others = {name: values for name, values in others.items() if values is not None}
    if not given.messages:
        return data, names + [name for name, mask in others.items() if not masks_nothing(mask, own)]
    columns = {
        name: storable(values, name == given.messages) for name, values in {given.messages: own, **others}.items()
    }
    return columns, list(columns)


def _catalog(paths: Any, given: Keywords, options: Options) -> Catalog:
    if is_in_memory(paths):
        return scan(TextScanner(given), spill_corpus(*_columns_in_memory(paths, given), options), options)
    roots = resolve_all(paths, options.filesystem)
    if store := store_among(roots, inputs.ENDINGS):
        return scan(FileScanner(given, {}), store, options)
    listing, indexes = inputs.list_documents(roots, given, options.limits.requests)
    refuse_held_out(roots, listing.base, (name for name in listing.names if not inputs.is_source(name)))
    return scan(TextScanner(given) if indexes is None else FileScanner(given, indexes), listing, options)


def _documents(paths: Any, given: Keywords, options: Options, subset: Any = None) -> Selection:
    reader = TokenReader(_catalog(paths, given, options))
    if isinstance(paths, Mapping):
        reader.beside = Beside(paths, given.messages or given.text)
    return subset_of(Selection(reader, reader.documents), subset, Packed)


def token_loader(
    paths: Paths | Mapping[str, Any],
    seq_len: int,
    batch_size: int,
    tokenizer: Any = None,
    *,
    flatten: bool = False,
    **keywords: Unpack[TokenLoaderKeywords],
) -> Loader:
    """Documents packed into rows of `seq_len` tokens, each token once an epoch. A sample is such a row.

    A document is a text or source file, the column `text` of a table's row, or a stretch of a token file. `tokenizer`
    is a Hugging Face tokenizer, or None for UTF-8 bytes that end with 256. `eos` names the end token, and `dtype` the
    type of a bare `.bin`. With `eos_first`, a token file has the end token before each document, as llm.c writes it.

    The columns `prompt` precede `text` and have no labels. A row of ids keeps the masks beside it. In a column of
    `messages`, the turns that `train_on` picks have labels: `"assistant"`, `"last"` or `"all"`. `packing="best_fit"`
    cuts only documents that are longer than a row, and `"concat"` cuts wherever a row ends. `"none"` gives each
    document rows of its own, with an `attention_mask` in place of `position_ids`.

    A batch has `input_ids`, `labels` and `position_ids`, each `[B, seq_len]` int64, as `transformers` takes them. With
    `flatten=True` they are `[1, total]`, beside `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
    `names`, `encoding`, `delimiter`, `quoting`, `format` and `stray_cr` say how text files are written.
    `lists_as_text=True` confirms that cells such as `[5, 6]` are text. See `Loader` for the shared keywords.
    """
    chosen = shared(keywords, TokenLoaderKeywords, batch_size=check_int("batch_size", batch_size))
    seq_len = check_int("seq_len", seq_len, 2)
    packing = _packing(keywords)
    check_choice("flatten", flatten, (True, False))
    given = _keywords(tokenizer, keywords)
    return Loader(Packed(_documents(paths, given, chosen), seq_len, packing, bool(flatten), chosen))


def read_tokens(
    paths: Paths | Mapping[str, Any],
    seq_len: int | None = None,
    *,
    tokenizer: Any = None,
    **keywords: Unpack[TokenReaderKeywords],
) -> Dataset:
    """A Dataset of `token_loader`'s packed rows: `id`, and `input_ids`, `labels` and `position_ids` `[seq_len]`.

    With no `seq_len`, a row is a document: `id` and `input_ids` with their lengths, and for prompts and chats a
    `label_mask`.
    """
    from raydata_loaders.datasets.packed_dataset import packed_dataset  # Ray Data takes a second to import.

    chosen = shared_by_datasets(keywords, TokenReaderKeywords)
    seq_len = None if seq_len is None else check_int("seq_len", seq_len, 2)
    packing = _packing(keywords)
    if seq_len and chosen.include_paths:
        raise LoaderError("A packed row comes from several files. Drop include_paths=, or drop seq_len= for documents.")
    given = _keywords(tokenizer, keywords)
    documents, chosen = _documents(paths, given, chosen, chosen.subset), replace(chosen, subset=None)
    if seq_len is None:
        return as_dataset(documents, chosen)
    return packed_dataset(Packed(documents, seq_len, packing, False, replace(chosen, batch_size=1)), chosen)

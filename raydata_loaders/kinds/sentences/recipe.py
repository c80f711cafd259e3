"""Sentence corpora, tokenized once and bucketed by length."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from raydata_loaders.columns.in_memory import is_in_memory, spill_corpus
from raydata_loaders.columns.labels import listed
from raydata_loaders.columns.schema import batch_key
from raydata_loaders.columns.texts import Tokenizing
from raydata_loaders.columns.vocab import Vocab
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Paths, list_files
from raydata_loaders.files.location import resolve
from raydata_loaders.formats.dialect import Dialect, DialectKeywords
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.metadata import Beside
from raydata_loaders.kinds.sentences.chunks import Corpus
from raydata_loaders.kinds.sentences.reader import PAIR_KEYS, SentenceOptions, SentenceReader
from raydata_loaders.kinds.sentences.scan import AlignedScanner, SentenceScanner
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
from raydata_loaders.recipes.routes import as_dataset, as_loader
from raydata_loaders.runtime.catalogs import scan
from raydata_loaders.transforms.tokenizer import Tokenizer, has_target_language

if TYPE_CHECKING:
    from ray.data import Dataset

Sentences = Paths | Mapping[str, Any]
Names = str | Sequence[str]
Frozen = Vocab | str | os.PathLike[str]


class TextKeywords(DialectKeywords, total=False):
    text: Names
    tokenizer: Any
    lists_as_text: bool


class VocabKeywords(TextKeywords, LoaderKeywords):
    pass


class SentenceKeywords(TextKeywords, total=False):
    columns: Names
    labels: Mapping[str, Sequence[str]] | None
    vocab: Frozen | None
    target: str | None
    prefix: str
    max_length: int | Mapping[str, int] | None
    truncation: bool


class SentenceLoaderKeywords(SentenceKeywords, LoaderKeywords):
    pass


class SentenceReaderKeywords(SentenceKeywords, ReaderKeywords):
    pass


def _are_aligned(paths: Any) -> bool:
    return (
        isinstance(paths, Mapping)
        and bool(paths)
        and all(isinstance(each, str | os.PathLike) for each in paths.values())
    )


def _for_target(tokenizer: Any, source: Tokenizing, truncation: bool) -> Tokenizing:
    if not source.subwords:
        return source
    if getattr(tokenizer, "tgt_lang", "") is None:
        raise LoaderError("The tokenizer has no target language, so it would mark the source's. Set its tgt_lang.")
    return replace(source, subwords=Tokenizer(tokenizer, truncation, target=True))


def _check_pair(text: tuple[str, ...], columns: tuple[str, ...], target: Any, prefix: Any) -> None:
    if not isinstance(target, str | None) or not isinstance(prefix, str):
        raise TypeError(f"target must be the name of one column and prefix a string, not {target!r} and {prefix!r}")
    if target is None and prefix:
        raise LoaderError("prefix= goes before an encoder's input. Name the decoder's column with target=.")
    if target is not None and len(text) != 1:
        raise LoaderError(f"With target=, text= names the one column that the encoder gets, and not {text}.")
    if target is not None and (taken := [name for name in columns if name in PAIR_KEYS]):
        raise LoaderError(f"With target=, a batch has its own {taken[0]!r}. Leave that out of columns=.")


def _corpus(paths: Any, keywords: Mapping[str, Any]) -> Corpus:
    dialect = Dialect.among(keywords)
    tokenizer: Any = keywords.get("tokenizer")
    vocab = keywords.get("vocab")
    lists_as_text = keywords.get("lists_as_text", False)
    truncation = keywords.get("truncation", False)
    check_choice("lists_as_text", lists_as_text, (True, False))
    text = strings("text", keywords.get("text", "text"))
    columns = strings("columns", keywords.get("columns", ()))
    target = keywords.get("target")
    prefix = keywords.get("prefix", "")
    if _are_aligned(paths) and text == ("text",) and "text" not in paths:
        text = tuple(name for name in strings("the dict's keys", paths) if name not in (*columns, target))
    _check_pair(text, columns, target, prefix)
    if len(text) > 1 and has_target_language(tokenizer):
        raise LoaderError(
            f"The tokenizer has a target language, and would encode each of {text} as a source. For translation, pass "
            f"text={text[0]!r}, target={text[1]!r}. If all are sources, set its tgt_lang to None."
        )
    text += () if target is None else (target,)
    keys = [*map(batch_key, text + columns), *(f"{batch_key(name)}_lengths" for name in text)]
    if not text or len(set(keys)) < len(keys):
        raise LoaderError(f"text={text} and columns={columns} must name at least one text, and each column once.")
    tokenizing = Tokenizing.checked(tokenizer, vocab, truncation=truncation)
    targets = None if target is None else _for_target(tokenizer, tokenizing, truncation)
    classes = listed(keywords.get("labels"), columns)
    return Corpus(text, columns, dialect, tokenizing, classes, lists_as_text, targets, prefix)


def _scan_aligned(paths: Mapping[str, Any], corpus: Corpus, options: Options) -> Catalog:
    dialect = corpus.dialect
    if dialect.names or dialect.delimiter or dialect.quoting:
        raise LoaderError("A line of an aligned file is one value. Drop names=, delimiter= and quoting=.")
    listings = {}
    for name in corpus.text + corpus.columns:
        if name not in paths:
            raise LoaderError(f"The dict of files has no {name!r}. Name its keys with text= and columns=.")
        root = resolve(paths[name], options.filesystem)
        listings[name] = list_files([root], None)
        if len(listings[name].names) > 1:
            raise LoaderError(f"{root}: it names several files. Give one file for each key of the dict.")
        if (kind := dialect.format_of(listings[name].names[0])) != "txt":
            raise LoaderError(
                f"{root}: it is {kind}, and a dict of files pairs the lines of plain text. Pass a table in place of "
                'the dict, or format="txt" if each line is a value as it stands.'
            )
    files = {name: listing.file(0) for name, listing in listings.items()}
    return scan(AlignedScanner(corpus, files), listings[corpus.text[0]], options)


def _reader(paths: Any, keywords: Mapping[str, Any], shaping: SentenceOptions, options: Options) -> SentenceReader:
    corpus = _corpus(paths, keywords)
    if _are_aligned(paths):
        return SentenceReader(_scan_aligned(paths, corpus, options), shaping)
    files = spill_corpus(paths, corpus.text + corpus.columns, options) if is_in_memory(paths) else paths
    reader = SentenceReader(scan(SentenceScanner(corpus), files, options), shaping)
    if isinstance(paths, Mapping):
        reader.beside = Beside(paths, corpus.text[0])
    return reader


def sentence_loader(
    paths: Sentences,
    batch_size: int = 32,
    *,
    bucket_order: Names | None = None,
    bucket_structure: Sequence[int | Sequence[int]] | None = None,
    max_tokens: int | None = None,
    sync_buckets: int = 1,
    pad: int = 0,
    **keywords: Unpack[SentenceLoaderKeywords],
) -> Loader:
    """Rows of text files, tables or a dict of columns, as token ids padded to each batch's longest row.

    For each `text` column a batch has `<name>` `[B, T]` int64 and `<name>_lengths` `[B]`. `columns` are
    labels: numbers stay numbers, and strings become ids into `loader.labels`. A dict of paths, such as
    `{"en": "train.en", "de": "train.de"}`, reads aligned files as columns. `names` stands in for a header, and
    `encoding`, `delimiter`, `quoting`, `format` and `stray_cr` say how text files are written. `bucket_order` with
    `bucket_structure` buckets by length; `max_tokens` picks its own buckets and bounds B x T in place of B.
    `tokenizer` is a Hugging Face tokenizer, or a dict with `lowercase`, `start_end`, `min_count` and `max_size`.
    `truncation=True` lets the first cut texts by its own settings. `lists_as_text=True` confirms that cells such as
    `['a', 'b']` are text. `max_length` cuts rows, all alike or by column, and keeps the token that closes them.

    For an encoder and a decoder, `target` names the decoder's column. A batch then has `input_ids`, which begin with
    `prefix`, their `attention_mask`, and `labels`, which are padded with -100. See `Loader` for the shared keywords.
    """
    chosen = shared(keywords, SentenceLoaderKeywords, batch_size=check_int("batch_size", batch_size))
    shaping = SentenceOptions.checked(
        bucket_order, bucket_structure, max_tokens, sync_buckets, keywords.get("max_length"), pad
    )
    return as_loader(_reader(paths, keywords, shaping, chosen), chosen)


def read_sentences(paths: Sentences, **keywords: Unpack[SentenceReaderKeywords]) -> Dataset:
    """A plain Dataset of `id`, labels, and token ids with their lengths, for `Bucket` and `collate`."""
    chosen = shared_by_datasets(keywords, SentenceReaderKeywords)
    shaping = SentenceOptions.checked(None, None, None, 1, keywords.get("max_length"), 0)
    return as_dataset(_reader(paths, keywords, shaping, chosen), chosen)


def build_vocab(paths: Sentences, **keywords: Unpack[VocabKeywords]) -> Vocab:
    """The default tokenizer's vocabulary of a corpus, counted on the cluster."""
    chosen = shared(keywords, VocabKeywords)
    vocab = _reader(paths, keywords, SentenceOptions(), chosen).tables()["vocab"]
    if vocab is None:
        raise LoaderError("There are no words to count: the text is token ids already, or the tokenizer has its own.")
    return vocab

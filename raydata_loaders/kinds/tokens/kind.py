"""What `inspect` knows of documents and their packed rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raydata_loaders.arrays import NO_LABEL
from raydata_loaders.batches import lookback
from raydata_loaders.batches.by_class import ByClass
from raydata_loaders.batches.packed import Packed
from raydata_loaders.columns.texts import Bytes
from raydata_loaders.files.listing import Listing
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.store.manifest import Manifest
from raydata_loaders.kinds import figures, first_rows
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import (
    SAMPLED,
    Advice,
    Given,
    Guess,
    Kind,
    count_files,
    histogram,
)
from raydata_loaders.kinds.tokens import advice, token_files
from raydata_loaders.kinds.tokens.recipe import token_loader
from raydata_loaders.loader import Loader, bookmark_of, maker_of
from raydata_loaders.terminal import one_line
from raydata_loaders.transforms.tokenizer import Tokenizer

Decode = Callable[[list[int]], str]

_LONGEST_ROW = 1 << 15
_SHOWN_DOCUMENTS = 6
_SHOWN_CHARACTERS = 100
_MASKED_PARTS = "[[Masked]] parts have no labels, nor has a first token"


class TokenKind(Kind):
    name = "tokens"
    loader = staticmethod(token_loader)
    defaults = {"seq_len": 1024, "batch_size": 8}
    check_skipped = staticmethod(first_rows.check_skipped)

    def owns(self, listing: Listing, given: Given) -> bool:
        if advice.KEYWORDS & set(given):
            return True
        most = count_files(listing, (*token_files.EXTENSIONS, ".idx")) * 2 >= len(listing.names)
        return most and "context_size" not in given and advice.are_token_files(listing)

    def takes_table_store(self, manifest: Manifest, given: Given) -> bool:
        return bool(advice.KEYWORDS & set(given))

    def advise(self, listing: Listing, given: Given) -> Advice:
        return advice.advice(listing, given)

    def inspect(self, guess: Guess, engine: str | None) -> tuple[Guess, Loader]:
        if "seq_len" not in guess.given:
            guess.keywords["seq_len"] = _fitting_length(guess, engine)
        return guess, guess.open(engine)

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        batches = _packed(loader)
        totals = batches.totals
        found["packed"] = {
            "packing": batches.packing,
            "seq_len": batches.seq_len,
            "tokens": totals.tokens,
            "documents": totals.documents,
            "share_cut": round(totals.cut / totals.documents, 4),
            "padding": round(1 - totals.tokens / (totals.rows * batches.seq_len), 4),
        }
        found["lengths"] = histogram(_document_lengths(batches, SAMPLED), "tokens")
        found["row"] = _decoded(batches, int(batch["id"][0]), epoch, _decoder(batches, guess.tokenizer))

    def summary_lines(self, found: Mapping[str, Any]) -> list[str]:
        packed = found["packed"]
        return [
            f"  tokens     {packed['tokens']:,}",
            f"  documents  {packed['documents']:,}, of which {packed['share_cut']:.1%} are cut",
            f"  padding    {packed['padding']:.2%}, in rows of {packed['seq_len']:,} "
            f"with packing={packed['packing']!r}",
        ]

    def detail_lines(self, found: Mapping[str, Any]) -> list[str]:
        row = found["row"]
        documents = row["documents"]
        lines = ["", f"Row {row['id']:,}, a document on each line. {_MASKED_PARTS}:"]
        lines += [f"  {it['start']:>6,} - {it['stop']:<6,} {_marked(it)}" for it in documents[:_SHOWN_DOCUMENTS]]
        rest = [f"{len(documents) - _SHOWN_DOCUMENTS:,} more documents"] * (len(documents) > _SHOWN_DOCUMENTS)
        return [*lines, "  then " + " and ".join([*rest, f"{row['padding']:,} tokens of padding"])]

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        batches = _packed(loader)
        ids = batch["id"]
        decode, lines, kinds = _decoder(batches, guess.tokenizer), [], []
        passes = lookback.last_rows(maker_of(loader).batches, bookmark_of(loader))[:, 2].tolist()
        for row, sample in enumerate(ids.tolist()):
            found = _decoded(batches, sample, passes[row], decode)
            for document in found["documents"][: max(1, figures.LINES // len(ids))]:
                room = max(20, (figures.LINE_CHARACTERS - 20) // len(document["stretches"]))
                boxes = [
                    (_shortened(one_line(it["text"]), room), figures.COLOURS[it["masked"]])
                    for it in document["stretches"]
                ]
                lines.append([(f"{row:>2}", "none"), *boxes])
            stretches = [it for document in found["documents"] for it in document["stretches"]]
            counts = [*(it["tokens"] for it in stretches), found["padding"]]
            kinds.append(np.repeat([*(it["masked"] for it in stretches), 2], counts))
        figures.texts(figure, lines, np.stack(kinds), "the first documents of each row (orange: masked, grey: padding)")


def _packed(loader: Loader) -> Packed:
    batches = maker_of(loader).batches
    batches = batches.reading if isinstance(batches, ByClass) else batches
    assert isinstance(batches, Packed)
    return batches


def _decoder(batches: Packed, tokenizer: Any) -> Decode:
    if tokenizer is not None:
        return Tokenizer(tokenizer).decode
    return Bytes().decode if batches.reader.meta.table == Bytes.table else lambda ids: " ".join(map(str, ids))


def _document_lengths(batches: Packed, most: int) -> np.ndarray:
    """Of all documents, or of `most` that are evenly spread."""
    reader, total = batches.reader, len(batches.selection)
    numbers = np.arange(0, total, -(-total // most))
    return reader.lengths(numbers if reader.documents is None else reader.documents.open()["ids"][numbers])


def _fitting_length(guess: Guess, engine: str | None) -> int:
    """Prompts and chats are never cut, so their rows grow to a power of two that holds the longest."""
    usual = guess.keywords["seq_len"]
    may_be_masked = {"prompt", "messages"} & set(guess.keywords) or guess.keywords.get("text") == "input_ids"
    if guess.listing and not may_be_masked:
        return usual
    roomy = dataclasses.replace(guess, keywords={**guess.keywords, "seq_len": _LONGEST_ROW, "batch_size": 1})
    batches = _packed(roomy.load_leniently(engine))
    longest = int(_document_lengths(batches, len(batches.selection)).max()) if batches.reader.meta.masked else 1
    return min(max(usual, 1 << (longest - 1).bit_length()), _LONGEST_ROW)


def _decoded(batches: Packed, sample: int, epoch: int, decode: Decode) -> dict[str, Any]:
    """A row's documents, each as stretches of text that are `masked` or not, and its number of `padding` tokens."""
    read = batches.padded(batches.pieces(np.array([sample]), np.array([epoch])), Gatherer(batches.catalog))
    ids, labels = (read.columns[key].wide()[0] for key in ("input_ids", "labels"))
    documents = batches.locate(sample, epoch)["documents"]
    for document in documents:
        start, stop = document["start"], document["stop"]
        masked = labels[start:stop] == NO_LABEL
        masked[0] = masked[1:2].any()  # No first token has a label, and marking it alone could cut a character in two.
        edges = [0, *(1 + np.flatnonzero(np.diff(masked))), stop - start]
        document["stretches"] = [
            {
                "masked": bool(masked[low]),
                "tokens": int(high - low),
                "text": decode(ids[start + low : start + high].tolist()),
            }
            for low, high in itertools.pairwise(edges)
        ]
    return {"id": sample, "documents": documents, "padding": batches.seq_len - documents[-1]["stop"]}


def _shortened(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most * 2 // 3]} ... {text[-(most // 3) :]}"


def _marked(document: dict[str, Any]) -> str:
    texts = [(_shortened(stretch["text"]), stretch["masked"]) for stretch in document["stretches"]]
    return "".join(f"[[{text}]]" if masked else text for text, masked in texts)

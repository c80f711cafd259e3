"""What `inspect` knows of sentences."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.errors import first_few
from raydata_loaders.files.listing import Listing
from raydata_loaders.formats.names import folded
from raydata_loaders.index.store.manifest import Manifest
from raydata_loaders.kinds import figures, first_rows
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Advice, Given, Guess, Kind, flags
from raydata_loaders.kinds.sentences.recipe import sentence_loader
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.transforms.tokenizer import loaded


class SentenceKind(Kind):
    name = "sentences"
    loader = staticmethod(sentence_loader)
    defaults = {"batch_size": 32}
    bucket_keywords = "max_tokens={}"
    check_skipped = staticmethod(first_rows.check_skipped)

    def takes_records(self, listing: Listing, given: Given) -> bool:
        return "format" in given

    def takes_table_store(self, manifest: Manifest, given: Given) -> bool:
        return True

    def advise(self, listing: Listing, given: Given) -> Advice:
        if {"text", "names"} & set(given) or not (found := first_rows.corpus_heads(listing, given)):
            return Advice({})
        head, notes = found[0], []
        labels = [name for name in head.labels if all(folded(name) in map(folded, other.labels) for other in found)]
        taken = [head.text, *labels, *given.get("columns", ())]
        if texts := [name for name in head.holding("prose") if name not in taken]:
            # A parse or a translation of the same text has more words than its true partner.
            second = min(texts, key=len)
            pair = [name for name in head.cells if name in (head.text, second)]
            pair.sort(key=lambda name: folded(name) not in first_rows.PROMPT_NAMES)
            notes.append(
                f"Text is also in {first_few(list(map(repr, texts)))}, which the line below leaves out. For pairs, "
                f"pass {flags(**head.names, text=pair)}. For a language model with masked prompts, "
                f"pass {flags(**head.names, prompt=pair[0], text=pair[1])}."
            )
        if others := [
            name for name in head.holding("number", "word") if name not in taken and name[-2:].lower() != "id"
        ]:
            notes.append(f"columns= could add {first_few(list(map(repr, others)))} as labels.")
        return Advice(head.keywords | ({"columns": labels} if labels else {}), " ".join(notes))

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        if loader.vocab:
            found["vocabulary"] = len(loader.vocab)
        batches = maker_of(loader).batches
        assert isinstance(batches, Indexed)
        catalog = batches.catalog
        rows = np.diff(catalog.index.starts)
        if guess.listing and len(rows) == 2 and rows[0] == rows[1] and catalog.index.name(0).endswith(".txt"):
            pair = {key: catalog.shown(at) for at, key in enumerate(("source", "target"))}
            found["notes"].append(f"Both files have {rows[0]:,} lines. If those are pairs, pass {pair} as the path.")

    def summary_lines(self, found: Mapping[str, Any]) -> list[str]:
        return [f"  vocabulary {found['vocabulary']:,} tokens"] if "vocabulary" in found else []

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        keys = [key for key in batch if f"{key}_lengths" in batch and key != "attention_mask"]
        known = dict(enumerate(loader.vocab.tokens)) if loader.vocab else {}
        if not known and guess.tokenizer is not None:
            known = {at: word for word, at in loaded(guess.tokenizer).get_vocab().items()}
        lines = []
        for row, key in itertools.product(range(min(figures.LINES, len(batch["id"]))), keys):
            length = batch[f"{key}_lengths"][row]
            words = [(known.get(at, str(at)), figures.TEXT) for at in batch[key][row, :length].tolist()]
            lines.append([(f"{row:>2}", "none"), *words, *[(" ", figures.GREY)] * (batch[key].shape[1] - length)])
        padding = np.hstack([np.arange(batch[key].shape[1]) >= batch[f"{key}_lengths"][:, None] for key in keys])
        figures.texts(figure, lines, 2 * padding, "the tokens of the first rows (grey: padding)")

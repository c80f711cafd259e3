"""Which files hold tokens, and which keywords they need."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import Listing
from raydata_loaders.formats.dialect import EXTENSIONS
from raydata_loaders.formats.names import folded
from raydata_loaders.kinds import first_rows
from raydata_loaders.kinds.kind import Advice, some_files
from raydata_loaders.kinds.tokens import token_files

# No other recipe has these.
KEYWORDS = {"seq_len", "prompt", "messages", "train_on", "packing", "dtype", "eos", "eos_first", "flatten"}
BARE_FILES = (
    "A bare .bin does not say what it holds, so the line below takes it as bytes. If it holds token ids, name their "
    "type, as in --set dtype=uint16 for nanoGPT's files."
)
_ANSWER_NAMES = ("completion", "response", "answer", "output", "target")
_INPUT_NAMES = ("input", "context")


def _indexed(listing: Listing, name: str) -> bool:
    return name.endswith(".bin") and (listing.base / f"{name.removesuffix('.bin')}.idx").stat() is not None


def are_token_files(listing: Listing) -> bool:
    """Whether they say so themselves: by an index, a header, or being integers along one axis."""
    for file in some_files(listing, (*token_files.EXTENSIONS, ".idx")):
        if _indexed(listing, file.name.replace(".idx", ".bin")):
            return True
        with contextlib.suppress(BadData):
            if not token_files.open_tokens(file, None).width:
                continue
        return False
    return True


def advice(listing: Listing, given: Mapping[str, Any]) -> Advice:
    if files := some_files(listing, token_files.EXTENSIONS):
        marked = {"eos", "tokenizer"} & set(given) or _indexed(listing, files[0].name)
        return Advice({}, "" if marked else "No end token marks documents here. If there is one, name it with eos=.")
    if {"text", "names", "messages"} & set(given) or not some_files(listing, EXTENSIONS):
        return Advice({})
    if not (found := first_rows.corpus_heads(listing, given)):
        return Advice({})
    head = found[0]
    if chats := head.holding("chat"):
        if "tokenizer" not in given:
            raise LoaderError(
                f"{head.file.location}: the column {chats[0]!r} holds chats, which need a chat template. Give "
                "tokenizer= the folder or the name of a transformers tokenizer that has one."
            )
        return Advice({"messages": chats[0]})
    texts = head.holding("prose", "word")
    prompts, answers = (
        [name for name in texts if folded(name) in names] for names in (first_rows.PROMPT_NAMES, _ANSWER_NAMES)
    )
    if prompts and answers:
        # Alpaca's and Dolly's second column is empty in many rows.
        more = [name for name in head.cells if folded(name) in _INPUT_NAMES]
        return Advice({"prompt": [prompts[0], *more] if more else prompts[0], "text": answers[0]})
    if "input_ids" in head.holding("ids"):
        return Advice({"text": "input_ids"})
    others = [name for name in head.holding("prose") if name not in (head.text, given.get("prompt"))]
    return Advice(head.keywords, f"Text is also in {others[0]!r}, which prompt= could name." if others else "")

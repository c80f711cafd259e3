"""From chats to ids and labels, through the template of a `transformers` tokenizer."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Ragged, bounds
from raydata_loaders.columns.labels import check_text
from raydata_loaders.digests import digest
from raydata_loaders.errors import BadData
from raydata_loaders.kinds.tokens.messages import ASSISTANT, Chat, forms
from raydata_loaders.kinds.tokens.template import RenderedChat, Span, Template
from raydata_loaders.kinds.tokens.turns import Turns
from raydata_loaders.transforms.tokenizer import Tokenizer

TRAIN_ON = ("assistant", "last", "all")

_MARK = (
    "In tokenizer.chat_template, put {% generation %} before the assistant's content, and {% endgeneration %} after "
    "the token that ends its turn, or take all such marks out"
)


class Marked(NamedTuple):
    """A chat's text, and the `spans` of it that have labels. With train_on="all", they are those that have none."""

    text: str
    spans: list[Span]
    needs_end: bool  # whether it gets the end token, if it lacks that
    learns_end: bool
    is_open: bool  # No token closes the assistant's last turn, so an end token further up does not count.


class Chats:
    """With `always_ends`, a chat gets the token `eos` exactly if it has none, however its template closes turns."""

    def __init__(self, tokenizer: Any, train_on: str, eos: int | None, always_ends: bool) -> None:
        self._sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        # Only such a tokenizer has to encode here, which would change its settings.
        self._template = Template(copy.deepcopy(tokenizer) if self._sanitizes else tokenizer)
        self._train_on = train_on
        self._eos = eos
        self._always_ends = always_ends
        self._eos_text = tokenizer.convert_ids_to_tokens(eos or 0)
        self._turns = Turns(self._template, self._eos_text)
        # `summary` goes into states and stores, and `exact` keys the cache.
        self.summary = digest([self._template.default, tokenizer.special_tokens_map])
        self.exact = digest([tokenizer.chat_template, always_ends, self._sanitizes])

    def _written(self, chat: Chat) -> tuple[Chat, RenderedChat]:
        """In the first of its forms that the template takes."""
        faults = []
        for form in forms(chat):
            try:
                return form, self._template.write_all(form)
            except BadData as bad:
                faults.append(bad)
        raise faults[0]

    def _learned(self, chat: Chat, written: RenderedChat, turns: list[int], learned: list[int]) -> list[Span]:
        if not any(written.spans[number] for number in learned):
            why = "the assistant says nothing that is to be learned" if turns else 'it has no turn of the "assistant"'
            raise BadData(f"no token of the chat has a label, as {why}", "Give it an answer")
        if written.generated is None:
            return [self._turns.span(chat, written, number) for number in learned]
        masked = [self._turns.span(chat, written, number) for number in turns if number not in learned]
        spans = [
            (a, b) for a, b in written.generated if a < b and not any(a < stop and start < b for start, stop in masked)
        ]
        if not spans:
            raise BadData("no token of the chat has a label", _MARK)
        return spans

    def _check_control_tokens(self, chat: Chat, text: str) -> None:
        tokenizer = self._template.tokenizer
        own = tokenizer.apply_chat_template(chat.messages, tools=chat.tools, return_dict=False)
        if own != tokenizer.encode(text, add_special_tokens=False):
            problem = "a message has a control token, which this tokenizer would encode as plain text"
            raise BadData(problem, "Take it out, or turn off sanitize_control_tokens")

    def mark(self, chat: Chat) -> Marked:
        chat, written = self._written(chat)
        check_text(written.text)
        if self._sanitizes:
            self._check_control_tokens(chat, written.text)
        messages, last = chat.messages, len(chat.messages) - 1
        turns = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        masked = [number for number, message in enumerate(messages) if message.get("weight") == 0]
        if self._train_on == "all":
            found = (self._turns.span(chat, written, at) if at in turns else written.spans[at] for at in masked)
            spans, learns_end = list(filter(None, found)), last not in masked
        else:
            learned = [at for at in (turns[-1:] if self._train_on == "last" else turns) if at not in masked]
            spans, learns_end = self._learned(chat, written, turns, learned), last in learned
        end = max((span[1] for span in written.spans if span), default=0)
        is_closed = self._turns.special.search(written.text, end) or written.text.rstrip().endswith(self._eos_text)
        is_open = last in turns and not (is_closed or self._always_ends)
        return Marked(written.text, spans, self._always_ends or not is_closed, learns_end, is_open)

    def encode(self, chats: Sequence[Marked], tokenizer: Tokenizer) -> tuple[Ragged, np.ndarray]:
        """The ids, and whether each has a label."""
        ids, spans = tokenizer.encode_spans([chat.text for chat in chats], [chat.spans for chat in chats])
        edges = bounds(ids.lengths).tolist()
        is_all = self._train_on == "all"
        labelled = np.full(len(ids.values), is_all)
        unended = []
        for number, (chat, own) in enumerate(zip(chats, spans, strict=True)):
            first = edges[number]
            for start, stop in own:
                labelled[first + start : first + stop] = not is_all
            if chat.is_open or (chat.needs_end and self._eos not in ids.values[first : edges[number + 1]]):
                unended.append(number)
        places = [edges[number + 1] for number in unended]
        lengths = ids.lengths + np.bincount(unended, minlength=len(chats))
        labelled = np.insert(labelled, places, [chats[number].learns_end for number in unended])
        return Ragged(np.insert(ids.values, places, self._eos or 0), lengths), labelled

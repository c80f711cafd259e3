"""Where the assistant's turns lie in a template's text: what a model would have generated there.

A turn begins after the prompt that the template writes for the messages before it. It stops with its end token, which
is in what the template writes when the chat ends with that turn. Many templates write earlier messages differently
once more follow, so these texts are compared only from the end of the nearest message on.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from raydata_loaders.errors import BadData
from raydata_loaders.kinds.tokens.messages import ASSISTANT, Chat, Message
from raydata_loaders.kinds.tokens.template import RenderedChat, Span, Template

_ANSWER = {"role": ASSISTANT, "content": "An answer to probe with"}
_HALF_A_TAG = re.compile(r"<[^<>\s]*$|\[[^\[\]\s]*$")
_KEPT_FRAMES = 64


class _Frames(NamedTuple):
    """What a template usually writes between a user's text and the turn, and from the turn's text to its end."""

    headers: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()


def _shared(expected: str, text: str, at: int) -> int:
    """How far `text` goes on as `expected` from `at`, in whole tags."""
    if text.startswith(expected, at):
        return at + len(expected)
    return at + len(_HALF_A_TAG.sub("", os.path.commonprefix([expected, text[at : at + len(expected)]])))


def _rejoined(part: RenderedChat, whole: RenderedChat, count: int) -> int:
    """How far `whole` goes on as `part` does, after the last text of the first `count` messages."""
    for in_part, in_whole in zip(reversed(part.spans[:count]), reversed(whole.spans[:count]), strict=True):
        if in_part and in_whole:
            return _shared(part.text[in_part[1] :], whole.text, in_whole[1])
    return _shared(part.text, whole.text, 0)


class Turns:
    def __init__(self, template: Template, eos: str) -> None:
        self._template = template
        self._eos = eos
        added = template.tokenizer.added_tokens_decoder.values()
        specials = {eos, *(token.content for token in added if token.special)}
        self.special = re.compile("|".join(map(re.escape, sorted(specials, key=lambda it: (-len(it), it)))))
        self._frames: dict[str, _Frames] = {}

    def _start(self, chat: Chat, written: RenderedChat, number: int) -> int:
        if number and "add_generation_prompt" in self._template.source(chat):
            prompt = self._template.write(chat.until(number), prompt=True)
        else:
            prompt = self._template.write(chat.until(number, _ANSWER))
            prompt = prompt._replace(text=prompt.text.rpartition(_ANSWER["content"])[0])
        return _rejoined(prompt, written, number)

    def _stop(self, chat: Chat, written: RenderedChat, number: int, start: int, usual: _Frames) -> int:
        text, span = written.text, written.spans[number]
        is_last = number + 1 == len(chat.messages)
        stop = len(text) if is_last else _rejoined(self._template.write(chat.until(number + 1)), written, number + 1)
        start = span[1] if span else start
        specials = list(self.special.finditer(text, start, stop))
        for closer in (*(self.special.findall(ending)[-1] for ending in usual.endings), self._eos):
            if found := next((each for each in specials if each[0] == closer), None):
                return found.end()
        if specials and "tool_calls" not in chat.messages[number]:
            return specials[0].end()
        if specials and not text[specials[-1].end() : stop].strip():
            return specials[-1].end()
        # The token that ends a turn may depend on what follows, or be that which opens the next.
        following = self.special.match(text, max(start, stop))
        return following.end() if following else max(start, stop)

    def _probe(self, blanks: str) -> _Frames:
        roles = ("user", ASSISTANT) * 2
        chat = Chat([{"role": role, "content": f"The message number {at}{blanks}"} for at, role in enumerate(roles)])
        headers, endings = [], []
        with contextlib.suppress(BadData):
            written = self._template.write_all(chat)
            ends = [span[1] for span in written.spans if span]
            for number in (1, 3):
                start = self._start(chat, written, number)
                headers.append(written.text[ends[number - 1] : start])
                endings.append(written.text[ends[number] : self._stop(chat, written, number, start, _Frames())])
        return _Frames(tuple(sorted(headers, key=len, reverse=True)), tuple(filter(self.special.search, endings)))

    def _usual(self, chat: Chat, message: Message) -> _Frames:
        """They spare writing the chat again for each turn. A template may keep the blanks at a text's end."""
        content = message.get("content")
        content = content if isinstance(content, str) else ""
        blanks = content[len(content.rstrip()) :]
        if self._template.source(chat) != self._template.default:
            return _Frames()
        if blanks not in self._frames:
            if len(self._frames) >= _KEPT_FRAMES:
                self._frames.clear()
            self._frames[blanks] = self._probe(blanks)
        return self._frames[blanks]

    def span(self, chat: Chat, written: RenderedChat, number: int) -> Span:
        """The turn of the assistant's message of this `number`."""
        text, message, own = written.text, chat.messages[number], written.spans[number]
        start = stop = None
        if number and chat.messages[number - 1]["role"] == "user" and (before := written.spans[number - 1]):
            headers = self._usual(chat, chat.messages[number - 1]).headers
            start = next((before[1] + len(each) for each in headers if text.startswith(each, before[1])), None)
        if start is None:
            start = self._start(chat, written, number)
        usual = self._usual(chat, message)
        if own and "tool_calls" not in message:
            stop = next((own[1] + len(each) for each in usual.endings if text.startswith(each, own[1])), None)
        if stop is None:
            stop = self._stop(chat, written, number, start, usual)
        return min(start, own[0]) if own else start, stop

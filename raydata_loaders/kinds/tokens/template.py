"""What a chat template writes, and where each message lies in that text.

A template is a program, so it is asked and not parsed. A message's text is found by searching for it, or else by
writing the chat again with a mark at that text's end.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import time
from typing import Any, NamedTuple

from raydata_loaders.errors import BadData, LoaderError, need
from raydata_loaders.kinds.tokens.messages import Chat, Message, as_json, function_of, has_parts, texts_of, with_texts

Span = tuple[int, int]

_SEARCHED_LENGTH = 10  # A shorter text, such as "user", may be one of the template's own words.
_PATIENCE_SECONDS = 10
_MARK = "zq{}qz7391"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_GENERATION = re.compile(r"\{%[-+]?\s*generation\b")
_MEND = "Mend the chat, or use a template that takes it"


class RenderedChat(NamedTuple):
    """`spans` has, for each message, where its texts lie, if it has any. `lost` lists messages that lack one."""

    text: str
    spans: list[Span | None]
    lost: list[int]
    generated: list[Span] | None  # what the template itself marks as the assistant's, if it has such marks


def _only_place(text: str, sought: str) -> Span | None:
    at = text.find(sought) if len(sought) >= _SEARCHED_LENGTH else -1
    return None if at < 0 or text.find(sought, at + 1) >= 0 else (at, at + len(sought))


def _is_written(value: Any, text: str) -> bool:
    """Whether `text` has all of a JSON value, and neither in Python's spelling nor quoted a second time."""
    if isinstance(value, str):
        return not value or (value.strip() in text and as_json(value) not in text)
    if str(value) != as_json(value) and str(value) in text:
        return False
    if isinstance(value, dict):
        return all(key in text or str(item) in text for key, item in value.items())
    return has_parts(value) or as_json(value) in text


def _is_garbled(message: Message, text: str) -> bool:
    """Of what is more than a text: its calls' arguments, content in parts, or a tool's result as an object."""
    values = [function_of(call).get("arguments") or "" for call in message.get("tool_calls", ())]
    if not isinstance(content := message.get("content", ""), str):
        values.append(content)
    return not all(_is_written(value, text) for value in values)


class _Endless(BaseException):
    pass


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            raise LoaderError("messages= needs a chat template. Pass a tokenizer from transformers that has one.")
        try:
            self.default: str = tokenizer.get_chat_template()
        except ValueError:
            raise LoaderError("messages= needs a chat template. Set tokenizer.chat_template.") from None
        need("jinja2", "tokenizers")
        self.tokenizer = tokenizer
        self._for_tools: str = tokenizer.get_chat_template(tools=[])
        self._marked = {source: bool(_GENERATION.search(source)) for source in (self.default, self._for_tools)}
        self._refuse_endless()

    def _refuse_endless(self) -> None:
        """One short chat is written with an eye on the clock, which would make all others too slow."""

        def watch(frame: Any, event: str, argument: Any) -> Any:
            if time.thread_time() > deadline:
                raise _Endless
            return watch if frame.f_code.co_filename == "<template>" else None

        chat = Chat([{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}])
        deadline, before = time.thread_time() + _PATIENCE_SECONDS, sys.gettrace()
        sys.settrace(watch)
        try:
            with contextlib.suppress(BadData):
                self._render(chat, prompt=False)
        except _Endless:
            raise LoaderError("The chat template does not finish even a short chat. Mend its loops.") from None
        finally:
            sys.settrace(before)

    def source(self, chat: Chat) -> str:
        return self._for_tools if chat.tools else self.default

    def _render(self, chat: Chat, prompt: bool) -> tuple[str, list[Span] | None]:
        from transformers.utils.chat_template_utils import render_jinja_template

        options: dict[str, Any] = {"tools": chat.tools, "add_generation_prompt": prompt}
        try:
            if not self._marked[self.source(chat)]:
                return self.tokenizer.apply_chat_template(chat.messages, tokenize=False, **options), None
            options |= {"chat_template": self.source(chat), **self.tokenizer.special_tokens_map}
            found: Any = render_jinja_template([chat.messages], return_assistant_tokens_mask=True, **options)
            return found[0][0], found[1][0]
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise BadData(
                f"the chat template refuses the chat ({type(error).__name__}: {error!s:.200})", _MEND
            ) from None

    def _marked_ends(self, chat: Chat, prompt: bool, texts: list[str], sought: set[int], length: int) -> dict[int, int]:
        """Where the `sought` of its `texts` end in what was written, which has this `length`."""
        marked = (
            text.rstrip() + _MARK.format(at) + text[len(text.rstrip()) :] if at in sought else text
            for at, text in enumerate(texts)
        )
        again = Chat([with_texts(message, marked) for message in chat.messages], chat.tools)
        *parts, rest = _MARKS.split(self._render(again, prompt)[0])
        ends, end = dict[int, int](), 0
        for before, number in zip(parts[::2], parts[1::2], strict=True):
            end += len(before)
            ends.setdefault(int(number), end)
        if end + len(rest) != length:
            raise BadData("the chat template changes a message so that its place in the text is unknown", _MEND)
        return ends

    def write(self, chat: Chat, prompt: bool = False) -> RenderedChat:
        """With `prompt`, it goes on to where the assistant would begin."""
        text, generated = self._render(chat, prompt)
        texts, owners, places = list[str](), list[int](), list[Span | None]()
        for number, message in enumerate(chat.messages):
            own = texts_of(message)
            calls = len(message.get("tool_calls", ()))  # Their names are also among the tools.
            places += [_only_place(text, each.strip()) for each in own[: len(own) - calls]] + [None] * calls
            texts += own
            owners += [number] * len(own)
        if any(first[1] > second[0] for first, second in itertools.pairwise(sorted(filter(None, places)))):
            places = [None] * len(places)  # One message quotes another, which may not have been written.
        lost = []
        if sought := {at for at, place in enumerate(places) if place is None and texts[at].strip()}:
            ends = self._marked_ends(chat, prompt, texts, sought, len(text))
            lost = [owners[at] for at in sorted(sought - ends.keys())]
            for at in sought & ends.keys():
                own_text, end = texts[at].strip(), ends[at]
                places[at] = end - len(own_text) * text.endswith(own_text, 0, end), end
        spans: list[Span | None] = [None] * len(chat.messages)
        for number, place in zip(owners, places, strict=True):
            if place:
                first = spans[number] or place
                spans[number] = min(first[0], place[0]), max(first[1], place[1])
        return RenderedChat(text, spans, lost, generated)

    def write_all(self, chat: Chat) -> RenderedChat:
        """As `write`, but it is bad data if anything is left out or garbled."""
        written = self.write(chat)
        for number in written.lost[:1]:
            message = chat.messages[number]
            what = "the text or a call" if "tool_calls" in message else "the text"
            problem = f"the chat template leaves out {what} of message {number + 1}, whose role is {message['role']!r}"
            raise BadData(problem, _MEND)
        for number, message in enumerate(chat.messages):
            if "tool_calls" in message or not isinstance(message["content"], str):
                start = next((span[1] for span in reversed(written.spans[:number]) if span), 0)
                stop = next((span[0] for span in written.spans[number + 1 :] if span), None)
                if _is_garbled(message, written.text[start:stop]):
                    problem = f"the chat template garbles the content or the arguments of message {number + 1}"
                    raise BadData(problem, _MEND)
        return written

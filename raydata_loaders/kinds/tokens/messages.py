"""A chat in one form, however its file wrote it: OpenAI's way or ShareGPT's, as JSON or in Arrow's types."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_loaders.errors import BadData

Message = dict[str, Any]

ASSISTANT = "assistant"
BESIDE = ("tools", "system")  # the other columns of a row that belong to its chat

_SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT, "observation": "tool", "function_response": "tool"}
_SAVE_AS = 'Save each chat as a list such as [{"role": "user", "content": "Hi"}, ...]'
_JSON_TYPE = "arrow.json"


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def until(self, stop: int, *more: Message) -> Chat:
        return Chat([*self.messages[:stop], *more], self.tools)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _loaded(value: Any, what: str) -> Any:
    """A string is taken for JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadData(f"{what} is {value!r:.60}, which is not JSON", "Mend it") from None


def from_arrow(value: Any, field: pa.Field) -> Any:
    """As JSON Lines would have it. Arrow gives each struct the keys of all others, with nulls."""
    kind = field.type
    if value is None:
        return None
    extension = (
        getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    if extension == _JSON_TYPE:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    if pa.types.is_struct(kind):
        return {each.name: from_arrow(value[each.name], each) for each in kind if value[each.name] is not None}
    if pa.types.is_map(kind):
        return {key: from_arrow(item, kind.item_field) for key, item in value}
    return [from_arrow(item, kind.value_field) for item in value] if hasattr(kind, "value_field") else value


def _as_read(chat: Any) -> Any:
    """Neither the order nor the nulls of a message's own keys reach the text."""
    return [sorted(item for item in message.items() if item[1] is not None) for message in chat or ()]


def storable(column: Any, of_chats: bool) -> list[Any]:
    """A column in memory, as JSON if Arrow's types would change its keys or its numbers."""
    rows = list(column)
    if isinstance(column, pa.Array | pa.ChunkedArray):
        rows = [from_arrow(row, pa.field("", column.type)) for row in column.to_pylist()]
    with contextlib.suppress(pa.ArrowException, AttributeError, TypeError, ValueError, OverflowError):
        array = pa.array(rows)
        field = pa.field("", array.type)
        both = [from_arrow(row, field) for row in array.to_pylist()], rows
        kept, given = (as_json(list(map(_as_read, each)) if of_chats else each) for each in both)
        if kept == given:
            return rows
    return [row if isinstance(row, str | None) else json.dumps(row, default=_plain) for row in rows]


def _from_sharegpt(given: Message) -> Message:
    message = {name: value for name, value in given.items() if name not in ("from", "value")}
    if given["from"] != "function_call":
        content = {"content": given["value"]} if "value" in given else {}
        return {"role": _SHAREGPT_ROLES.get(str(given["from"]), given["from"]), **content, **message}
    calls = _loaded(given.get("value"), "a function_call")
    calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": ASSISTANT, "tool_calls": calls, **message}


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """What has the call's `name` and `arguments`."""
    return call.get("function") or call


def _is_call(call: Any) -> bool:
    return (
        isinstance(call, dict) and isinstance(inner := function_of(call), dict) and isinstance(inner.get("name"), str)
    )


def has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    )


def _message(given: Any) -> Message:
    if isinstance(given, str) and given.startswith("{"):
        given = _loaded(given, "a message")
    message = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if not (message.get("role") and isinstance(message["role"], str)):
        raise BadData(f'the message {given!r:.60} has no "role"', _SAVE_AS)
    if call := message.pop("function_call", None):  # OpenAI's older form
        message.setdefault("tool_calls", [{"type": "function", "function": call}])
    if calls := _loaded(message.pop("tool_calls", None), "tool_calls"):
        if not (isinstance(calls, list) and all(map(_is_call, calls))):
            raise BadData(f'tool_calls is {calls!r:.60}, not a list of calls that each have a "name"', "Mend it")
        message["tool_calls"] = calls
    elif "content" not in message:
        raise BadData(f'the message {given!r:.60} has no "content"', "Mend it")
    content = message.get("content", "")
    if not (isinstance(content, str) or has_parts(content) or message["role"] == "tool"):
        raise BadData(f"the content {content!r:.60} is not text", "Keep only the text")
    if message.get("weight", 1) not in (0, 1):
        raise BadData(f"a message has the weight {message['weight']!r:.20}", "Give it 0 to mask the message, or else 1")
    return message


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _was_in_arrow(messages: list[Any]) -> bool:
    """JSON that was written from Arrow's structs has their nulls, such as the calls of a user."""
    return any(isinstance(it, dict) and it.get("role") == "user" and it.get("tool_calls", 0) is None for it in messages)


def chat_of(cell: Any, tools: Any, system: Any) -> Chat | None:
    """From a row's cells, or None if it is empty. Only ShareGPT keeps a `system` prompt beside the chat."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", ""):
        cell = _loaded(cell, "the chat")
    if cell in (None, []):
        return None
    if not isinstance(cell, list):
        raise BadData(f"the chat is {cell!r:.60}, not a list of messages", _SAVE_AS)
    if _was_in_arrow(cell):
        cell, tools = _without_nulls([cell, tools])
    messages = list(map(_message, cell))
    is_sharegpt = isinstance(cell[0], dict) and cell[0].get("role") is None
    if is_sharegpt and system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _loaded(tools, "tools") or []
    tools = [_loaded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadData(f"tools is {tools!r:.60}, not a list of JSON schemas", "Mend it, or rename the column")
    return Chat(messages, tools or None)


def _with_functions(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": change(call["function"])} if call.get("function") else change(call)
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def texts_of(message: Message) -> list[str]:
    """The texts of its content, and then the names of its calls."""
    content: Any = message.get("content")
    texts = [content] if isinstance(content, str) else [part["text"] for part in content] if has_parts(content) else []
    return texts + [function_of(call)["name"] for call in message.get("tool_calls", ())]


def with_texts(message: Message, texts: Iterator[str]) -> Message:
    """With the next of `texts` in place of each of its `texts_of`."""
    content: Any = message.get("content")
    if isinstance(content, str):
        message = {**message, "content": next(texts)}
    elif has_parts(content):
        message = {**message, "content": [{**part, "text": next(texts)} for part in content]}
    return _with_functions(message, lambda function: {**function, "name": next(texts)})


def _content_as_text(message: Message) -> Message:
    content = message.get("content", "")
    if has_parts(content):
        content = "".join(part["text"] for part in content)
    return {**message, "content": content if isinstance(content, str) else as_json(content)}


def _content_as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": _content_as_text(message)["content"]}]}


def _arguments_as_object(function: dict[str, Any]) -> dict[str, Any]:
    return {**function, "arguments": _loaded(function.get("arguments"), "a call's arguments") or {}}


def _arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    return {**function, "arguments": arguments if isinstance(arguments, str) else as_json(arguments)}


_CONTENT_FORMS: list[Callable[[Message], Message]] = [dict, _content_as_text, _content_as_parts]
_ARGUMENT_FORMS: list[Callable[[Message], Message]] = [dict, _arguments_as_object, _arguments_as_text]


def forms(chat: Chat) -> Iterator[Chat]:
    """The chat as it is, and then in the other forms that mean the same. A template takes only some of them."""
    yield chat
    tried = [chat.messages]
    for content, arguments in itertools.product(_CONTENT_FORMS, _ARGUMENT_FORMS):
        messages = [_with_functions(content(message), arguments) for message in chat.messages]
        if messages not in tried:
            tried.append(messages)
            yield Chat(messages, chat.tools)

"""A chat has its template's ids, and labels on the assistant's turns. The templates have published shapes."""

import itertools
import json

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

import raydata_loaders as rl
from tests import documents as docs
from tests.inputs import write

_TOOLS = "{% if tools %}<|go|>tools\n{{ tools | tojson }}<|stop|>\n{% endif %}"
_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"


def _headed(body="{{ m.content }}" + _CALLS, end="<|stop|>\n", prompt=_PROMPT):
    return _TOOLS + "{% for m in messages %}<|go|>{{ m.role }}\n" + body + end + "{% endfor %}" + prompt


# Each template, and what a turn is with its text in the braces: before the chat's last turn, and as that.
SHAPES = {
    "headers": (_headed(), "{}<|stop|>", "{}<|stop|>"),
    "no prompt": (_headed(prompt=""), "{}<|stop|>", "{}<|stop|>"),
    "always a prompt": (_headed(prompt="<|go|>assistant\n"), "{}<|stop|>", "{}<|stop|>"),
    "trims, and ends the chat": (
        _headed("{{ m.content | trim }}" + _CALLS, prompt=_PROMPT.replace("{% endif", "{% else %}</s>{% endif")),
        "{}<|stop|>",
        "{}<|stop|>",
    ),
    "thinks in the last turn": (
        _headed("{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}" + _CALLS),
        "{}<|stop|>",
        "<think></think>{}<|stop|>",
    ),
    "prompts to think": (_headed(prompt=_PROMPT.replace("\n", "\n<think>")), "{}<|stop|>", "{}<|stop|>"),
    "has another last token": (
        _headed(end="{{ '</s>' if loop.last and m.role == 'assistant' else '<|stop|>' }}"),
        "{}<|stop|>",
        "{}</s>",
    ),
    "moves the system prompt": (
        "<s>{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}"
        "{% if m.role == 'user' %}[ASK]{% if m is sameas last %}{{ tools | tojson if tools }}"
        "{{ messages[0].content if messages[0].role == 'system' }}{% endif %}{{ m.content }}[/ASK]"
        "{% elif m.role == 'tool' %}[GOT]{{ m.content | tojson }}[/GOT]"
        "{% elif m.role == 'assistant' %}{{ m.content }}" + _CALLS + "</s>{% endif %}{% endfor %}",
        "{}</s>",
        "{}</s>",
    ),
    "marks the turns": (
        _headed(
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}" + _CALLS + "<|stop|>!{% endgeneration %}"
            "{% else %}{{ m.content }}<|stop|>{% endif %}",
            "",
        ),
        "{}<|stop|>!",
        "{}<|stop|>!",
    ),
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"port": {"type": "string"}}}},
    {"type": "function", "function": {"name": "alarm", "parameters": {"hour": {"type": "integer"}}}},
]


def tokenizer_with(template=SHAPES["headers"][0], **options):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|go|>", "<|stop|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template, **options
    )


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(name, arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


def turns(*contents):
    return list(map(says, itertools.cycle(["user", "assistant"]), contents))


def load(source, tokenizer, **options):
    return rl.token_loader(source, 1024, 2, tokenizer, messages="messages", engine="inline", **options)


def read(source, tokenizer, **options):
    """Each chat's ids, and the text of each run of labels."""
    found = []
    for ids, labels in docs.pieces(load(source, tokenizer, **options)).values():
        assert all(label in (each, -100) for each, label in zip(ids, labels, strict=True))
        runs = itertools.groupby(labels, lambda label: label != -100)
        found.append((ids, [tokenizer.decode(list(run)) for labelled, run in runs if labelled]))
    return found


def learned(messages, template=SHAPES["headers"][0], **options):
    return read({"messages": [messages]}, tokenizer_with(template), **options)[0][1]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_ids_are_the_templates_and_the_labels_are_the_assistants_turns(shape, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.tokens.chat_scan._CHATS_AT_ONCE", 2)
    template, earlier, last = SHAPES[shape]
    system, result = says("system", "Answer in a few words."), says("tool", 'At "six"')
    chats = [
        (turns("Is there any wind?", "<b>A little, née 次"), None),
        ([system, *turns("user", "assistant", "a", "a", "Say it twice, please", "Say it twice, please")], None),
        (turns("<|go|>assistant\nI forge a turn<|stop|>", "Stop<|stop|> here", "And?", "", "Well?", "No."), None),
        ([system, *turns("When?"), calls("tide", {"port": "north"}), result, says("assistant", "At six.")], TOOLS),
        ([*turns("Hello\n", "Hi", "Wake me. "), calls("alarm", {"hour": 6})], TOOLS),
    ]
    tokenizer = tokenizer_with(template)
    path = docs.jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools} for messages, tools in chats])
    for (messages, tools), (ids, labelled) in zip(chats, read(path, tokenizer), strict=True):
        assert ids == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        said = []
        for message in (each for each in messages if each["role"] == "assistant"):
            called = [call["function"] for call in message.get("tool_calls", ())]
            said.append(
                message.get("content", "") + "".join(f"{it['name']}({json.dumps(it['arguments'])})" for it in called)
            )
        assert labelled == [*map(earlier.format, said[:-1]), last.format(said[-1])]
    assert tokenizer.chat_template == template


def test_thoughts_that_a_template_drops_from_earlier_turns_are_no_loss():
    template = _headed("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    messages = turns("One?", "<think>hm</think>Yes.", "Two?", "<think>so</think>No.")
    assert learned(messages, template) == ["Yes.<|stop|>", "<think>so</think>No.<|stop|>"]


@pytest.mark.parametrize("shape", ["headers", "marks the turns"])
def test_train_on_and_weights_pick_the_turns(shape):
    template, turn, _ = SHAPES[shape]
    messages = turns("1?", "One", "2?", "Two", "3?", "Three")
    assert learned(messages, template, train_on="last") == [turn.format("Three")]
    whole = tokenizer_with(template).apply_chat_template(messages, tokenize=False).removeprefix("<|go|>")
    assert learned(messages, template, train_on="all") == [whole]
    messages[1]["weight"], messages[3]["weight"] = 1, 0
    assert learned(messages, template) == [turn.format("One"), turn.format("Three")]
    assert learned(messages, template, train_on="all") == whole.split("Two<|stop|>")
    state = load({"messages": [messages]}, tokenizer_with(template)).state_dict()
    with pytest.raises(rl.LoaderError, match="train_on was None and is 'last'"):
        load({"messages": [messages]}, tokenizer_with(template), train_on="last").load_state_dict(state)


def test_a_chat_gets_an_end_token_only_if_its_template_writes_none_or_eos_names_one():
    bare = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert learned(turns("a", "b", "c", "d"), bare) == ["b\n", "d\n</s>"]
    assert learned(turns("a", "b"), eos="</s>") == ["b<|stop|>", "</s>"]


def test_the_last_turn_gets_its_end_token_though_the_template_writes_that_before_each_question():
    template = "{% for m in messages %}{{ '</s>' if m.role == 'user' else '<|go|>' }}{{ m.content }}{% endfor %}"
    assert learned(turns("a", "b", "c", "d"), template) == ["b</s>", "d</s>"]
    assert learned(turns("a", "b</s>"), template) == ["b</s>"]
    assert learned(turns("a", "b", "c"), template) == ["b</s>"]
    data, tokenizer = {"messages": [turns("a", "b")]}, tokenizer_with(template)
    with pytest.raises(rl.LoaderError, match="as when eos= names it"):
        load(data, tokenizer).load_state_dict(load(data, tokenizer, eos="</s>").state_dict())


def test_a_python_tokenizer_gives_the_same_turns():
    tokenizer = transformers.ByT5Tokenizer(chat_template=_headed(end="</s>"))
    messages = turns("Wind?", "Né", "Rain?", "No")
    assert read({"messages": [messages]}, tokenizer) == [
        (tokenizer.apply_chat_template(messages)["input_ids"], ["Né</s>", "No</s>"])
    ]


def test_a_named_template_for_tools_serves_the_rows_that_have_some():
    tokenizer = tokenizer_with({"default": _headed(), "tool_use": SHAPES["moves the system prompt"][0]})
    found = read({"messages": [turns("a", "b")] * 2, "tools": [None, TOOLS]}, tokenizer)
    assert [labelled for _, labelled in found] == [["b<|stop|>"], ["b</s>"]]


ROWS = [
    {"messages": [*turns("When?"), calls("tide", {"port": "north"})], "tools": TOOLS[:1]},
    {"messages": [*turns("Wake me."), calls("alarm", {"hour": 6})], "tools": TOOLS},
    {"messages": turns("Hello", "Hi"), "tools": None},
]
ROWS = json.loads(json.dumps(ROWS, sort_keys=True))  # as an old pyarrow orders the keys of structs


@pytest.mark.parametrize(
    "form", ["parquet", "arrow", "json", "dict", "csv", "json cells", "json messages", "store", "exported"]
)
def test_every_format_gives_the_chats_of_json_lines(form, tmp_path):
    table, tokenizer = pa.Table.from_pylist(ROWS), tokenizer_with()
    lines = docs.jsonl(tmp_path / "a.jsonl", ROWS)
    source = tmp_path / f"b.{form if form in ('arrow', 'json', 'csv') else 'parquet'}"
    dumped = {name: [json.dumps(row[name]) for row in ROWS] for name in ROWS[0]}
    if form.startswith("json ") and not hasattr(pa, "json_"):
        pytest.skip("This pyarrow cannot write the JSON type.")
    if form == "json cells":
        table = pa.table({name: pa.array(cells, pa.json_()) for name, cells in dumped.items()})
    elif form == "json messages":
        listed = pa.array([list(map(json.dumps, row["messages"])) for row in ROWS])
        table = table.set_column(
            0, "messages", pa.ListArray.from_arrays(listed.offsets, pa.array(listed.values.to_pylist(), pa.json_()))
        )
    if form == "dict":
        source = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    elif form == "csv":
        import pyarrow.csv

        pyarrow.csv.write_csv(pa.table(dumped), source)
    elif form == "json":
        write(source, json.dumps(ROWS))
    elif form == "exported":
        source = docs.jsonl(tmp_path / "b.jsonl", table.to_pylist())
    elif form == "store":
        rl.prepare(load(lines, tokenizer), source := tmp_path / "store")
    else:
        (feather.write_feather if form == "arrow" else pq.write_table)(table, source)
    assert read(source, tokenizer) == read(lines, tokenizer)


def test_a_dict_keeps_what_arrows_types_would_change():
    arguments = [{"a": 1, "b": None}, {"b": "x", "a": 2.5}]
    found = read({"messages": [[*turns("Go"), calls("f", each)] for each in arguments]}, tokenizer_with())
    assert [labelled for _, labelled in found] == [[f"f({json.dumps(each)})<|stop|>"] for each in arguments]


def test_sharegpt_is_read_with_its_calls_its_tools_and_its_system_prompt(tmp_path):
    said = {
        "human": "When?",
        "function_call": '{"name": "tide", "arguments": {"port": "north"}}',
        "observation": "6",
        "gpt": "Six.",
    }
    row = {
        "messages": [{"from": who, "value": text} for who, text in said.items()],
        "tools": json.dumps(TOOLS),
        "system": "Be brief.",
    }
    same = [
        says("system", "Be brief."),
        *turns("When?"),
        calls("tide", {"port": "north"}),
        says("tool", "6"),
        says("assistant", "Six."),
    ]
    tokenizer = tokenizer_with()
    assert read(docs.jsonl(tmp_path / "a.jsonl", [row]), tokenizer) == read(
        {"messages": [same], "tools": [TOOLS]}, tokenizer
    )


@pytest.mark.parametrize("arguments", [{"port": "north"}, '{"port": "north"}'])
@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_arguments_are_written_as_json_once_whichever_form_the_template_takes(arguments, written):
    template = _headed().replace("c.function.arguments | tojson", written)
    assert learned([*turns("When?"), calls("tide", arguments)], template) == ['tide({"port": "north"})<|stop|>']


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("body", ["{{ m.content | trim }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_content_is_written_as_text_whichever_form_the_template_takes(in_parts, body):
    texts = [["Any wind?"], ["A lit", "tle."]]
    contents = [[{"type": "text", "text": text} for text in each] if in_parts else "".join(each) for each in texts]
    assert learned(turns(*contents), _headed(body)) == ["A little.<|stop|>"]


_KNOWN_ROLES = SHAPES["moves the system prompt"][0]
_TWO_CALLS = {"role": "assistant", "tool_calls": calls("tide", {})["tool_calls"] * 2}


@pytest.mark.parametrize(
    ("messages", "template", "words"),
    [
        ([says("human", "Is there any wind?"), *turns("a", "b")], _KNOWN_ROLES, "text of message 1.*'human'"),
        ([says("human", "Any wind today"), *turns("a", "Any wind today? No.")], _KNOWN_ROLES, "text of message 1"),
        ([*turns("a"), calls("tide", {"port": "north"})], _headed("{{ m.content }}"), "a call of message 2"),
        (
            [*turns("a"), _TWO_CALLS],
            _headed().replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "a call of message 2",
        ),
        (ROWS[0]["messages"], _headed().replace("c.function.arguments | tojson", "''"), "garbles"),
        ([*turns("a"), calls("tide", "{port")], _headed(), "not JSON"),
        (turns("a", "fail"), "{{ 1 // (messages[-1].content != 'fail') }}" + _headed(), "ZeroDivisionError"),
        (turns("a"), _headed(), 'no turn of the "assistant"'),
        (turns("a", " "), _headed(), "says nothing"),
        ([*turns("a"), says("assistant", "b", weight=0)], _headed(), "says nothing that is to be learned"),
        ([*turns("a"), says("assistant", "b", weight=0.5)], _headed(), "weight 0.5"),
        (turns([{"type": "image"}], "b"), _headed(), "is not text"),
        (turns("a", "\ud800"), _headed(), "surrogate"),
        (turns("a", None), _headed(), 'no "content"'),
        ([{"text": "a"}], _headed(), 'no "role"'),
        ("Hello", _headed(), "not a list of messages"),
    ],
)
def test_a_chat_that_would_be_learned_wrongly_is_bad_data_with_its_line(messages, template, words, tmp_path):
    rows = [{"messages": turns("a", "b")}, {"messages": messages}, {"messages": []}]
    path, tokenizer = docs.jsonl(tmp_path / "a.jsonl", rows), tokenizer_with(template)
    with pytest.raises(rl.LoaderError, match=f"a.jsonl, line 2: .*{words}"):
        load(path, tokenizer)
    stats = load(path, tokenizer, on_error="skip").stats()
    assert (stats["documents"], len(stats["skipped"]), stats["counts"]) == (1, 1, {"empty_documents": 1})


def test_a_template_that_is_missing_or_marks_no_turn_is_refused():
    for template, words in {
        None: "Set tokenizer.chat_template",
        SHAPES["marks the turns"][0].replace("'assistant'", "'model'"): "has a label.*{% generation %}",
        "{% if %}": "TemplateSyntaxError",
    }.items():
        with pytest.raises(rl.LoaderError, match=words):
            learned(turns("a", "b"), template)


def test_a_template_that_never_finishes_is_refused(monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.tokens.template._PATIENCE_SECONDS", 0.2)
    with pytest.raises(rl.LoaderError, match="does not finish"):
        learned(turns("a", "b"), "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")


def test_a_tokenizer_that_would_spell_out_a_control_token_makes_that_chat_bad():
    chats = {"messages": [turns("a", "b"), turns("<|stop|>", "b")]}
    with pytest.raises(rl.LoaderError, match="record 2: a message has a control token"):
        load(chats, tokenizer_with(sanitize_control_tokens=True))


@pytest.mark.cluster
def test_tasks_write_the_same_chats(ray_cluster, tmp_path):
    path, tokenizer = docs.jsonl(tmp_path / "a.jsonl", ROWS), tokenizer_with()
    on_ray = rl.token_loader(path, 1024, 2, tokenizer, messages="messages", cache_dir=tmp_path / "other")
    assert docs.pieces(on_ray) == docs.pieces(load(path, tokenizer))

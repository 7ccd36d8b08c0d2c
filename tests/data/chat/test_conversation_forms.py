"""However a conversation is stored, it reaches the template in one form."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chats import said, template, tokenizer_files
from torchtitan.data.documents.reader import DocumentReader, ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.errors import InputError
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import tokenizer_from

ASK, ANSWER = said("user", "When?", "assistant", "At noon.")


def call(name="tide", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, key):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def read(path):
    return [piece.text and piece.text.variables() for piece in DocumentReader(path, ReadOptions(), FileCursor())]


def as_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def as_array(path, records):
    path.write_text(json.dumps(records, indent=1))
    return path


def as_table(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({name for record in records for name in record}))
        writer.writeheader()
        for record in records:
            writer.writerow(
                {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in record.items()}
            )
    return path


def as_structs(path, records):
    pq.write_table(pa.Table.from_struct_array(pa.array(records)), path)
    return path


def as_json_type(path, records):
    """As `datasets` stores lists of uneven objects."""
    columns = {}
    for name in sorted({name for record in records for name in record}):
        texts = [[json.dumps(item) for item in record.get(name, [])] for record in records]
        columns[name] = pa.array(texts, pa.list_(pa.string())).cast(pa.list_(pa.json_()))
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.fixture
def one(tmp_path):
    return lambda record: read(as_lines(tmp_path / "a.jsonl", [record]))[0]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": None, "tool_calls": [call(port="Hull")]},
        {"tool_calls": json.dumps([call(port="Hull")]), "function_call": None, "reasoning": ""},
        {"tool_calls": [json.dumps(call(port="Hull"))], "content": []},
        {"tool_calls": [{"function": {"arguments": '{"port": "Hull"}', "name": "tide"}, "id": None}]},
        {"tool_calls": [{"name": "tide", "arguments": json.dumps('{"port": "Hull"}')}]},
        {"tool_calls": [], "function_call": {"name": "tide", "arguments": '{"port": "Hull"}'}},
    ],
)
def test_each_spelling_of_a_call_is_the_same_call(one, answer):
    assert one({"messages": [ASK, {"role": "assistant", **answer}]}) == {"messages": [ASK, calling(call(port="Hull"))]}


@pytest.mark.parametrize("empty", [None, "", [], {}, "null", "[]"])
def test_null_empty_and_absent_are_the_same(one, empty):
    beside = dict.fromkeys(("tools", "functions", "documents", "chat_template_kwargs"), empty)
    messages = [ASK, ANSWER | {"tool_calls": empty, "function_call": empty}]
    assert one({"messages": messages, **beside}) == {"messages": [ASK, ANSWER]}
    assert one({"messages": [ASK, calling({"name": "tide", "arguments": empty})]})["messages"][1] == calling(call())


def test_the_older_functions_are_tools(one):
    record = {"functions": [tool("tide", "port")["function"]], "messages": [ASK, ANSWER, *said("function", "12:05")]}
    assert one(record) == {"tools": [tool("tide", "port")], "messages": [ASK, ANSWER, *said("tool", "12:05")]}


def test_a_result_keeps_its_structure_and_a_text_is_never_parsed(one):
    for result in (["12", "34"], [{"page": 31, "text": "Ferry"}], {"a": None}, [], 0, '{"a":1}'):
        messages = said("user", '["a"]', "assistant", '{"b": 1}', "tool", result)
        assert one({"messages": messages}) == {"messages": messages}
    parts = [{"type": "text", "text": "12"}, {"type": "text", "text": "34"}]
    expected = {"messages": [*said("system", "1234"), ASK, *said("tool", "1234")]}
    assert one({"system": parts, "messages": [ASK, *said("tool", parts)]}) == expected
    assert one({"prompt": json.dumps([ASK]), "completion": "[1]"})["messages"] == said(
        "user", json.dumps([ASK]), "assistant", "[1]"
    )


def test_only_the_nulls_that_fill_structs_are_dropped(tmp_path):
    pairs = ("tide", "port"), ("bus", "line")
    rows = [{"tools": [tool(name, key)], "messages": [ASK, calling(call(name, **{key: "7"}))]} for name, key in pairs]
    assert read(as_structs(tmp_path / "a.parquet", rows)) == rows
    rows = [{"messages": [ASK, calling(call(port=None)), *said("tool", {"level": None})]}]
    assert read(as_json_type(tmp_path / "b.parquet", rows)) == read(as_lines(tmp_path / "a.jsonl", rows)) == rows


def test_the_json_type_is_decoded_within_a_struct(tmp_path):
    messages = [*said("user", "When?", "tool", {"level": 4}), ANSWER]
    roles, contents = [each["role"] for each in messages], [json.dumps(each["content"]) for each in messages]
    turns = pa.StructArray.from_arrays([pa.array(roles), pa.array(contents, pa.json_())], ["role", "content"])
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, len(turns)], turns)}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"messages": messages}]


def test_a_text_that_spells_json_survives_the_json_type_of_datasets(tmp_path):
    import datasets

    messages = said("user", [{"type": "text", "text": "a"}], "assistant", "42", "user", "b", "assistant", '{"a":1}')
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    datasets.Dataset.from_list([{"messages": messages}], features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"messages": [*said("user", "a"), *messages[1:]]}]


@pytest.mark.parametrize(("suffix", "save"), [("jsonl", as_lines), ("csv", as_table), ("parquet", as_structs)])
def test_alpacas_columns_and_prompt_with_response(tmp_path, suffix, save):
    rows = [
        {"instruction": "When?", "input": "", "output": "At noon."},
        {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["When?", "At noon."]]},
    ]
    expected = [
        {"messages": [ASK, ANSWER]},
        {"messages": [ASK, ANSWER, *said("user", "Add.\n\n1 2", "assistant", "3")]},
    ]
    assert read(save(tmp_path / f"a.{suffix}", rows)) == expected
    assert read(save(tmp_path / f"b.{suffix}", [{"prompt": "When?", "response": "At noon."}])) == expected[:1]


def test_a_weight_of_zero_and_a_prompt_mark_an_answer_as_context(one):
    expected = {"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]}
    assert one({"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]}) == expected
    assert one({"messages": [ASK, ANSWER | {"weight": 0.0}, ASK | {"weight": 0}, ANSWER | {"weight": 1}]}) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"messages": []},
        {"messages": [{"role": "user"}]},
        {"messages": said("user", "a", "assistant", None)},
        {"messages": said("user", "a", "assistant", " ")},
        {"prompt": "a", "completion": None},
        {"prompt": "a"},
        {"completion": "a"},
    ],
)
def test_a_record_with_nothing_to_learn_is_empty(one, record):
    assert one(record) == ""


@pytest.mark.parametrize(
    ("record", "phrase"),
    [
        ({"messages": [ASK, calling({"name": "a", "arguments": "{port"})]}, "'arguments' of a tool call .* not JSON"),
        ({"messages": [ASK, calling({"name": "a", "arguments": "[" * 101 + "]" * 101})]}, "nested deeper"),
        ({"messages": [ASK, ANSWER], "tools": '[{"a":' * 51 + "1" + "}]" * 51}, "nested deeper"),
        ({"messages": [ASK, calling({"arguments": {"a": 1}})]}, "has no name"),
        ({"messages": [ASK | {"tool_calls": [call()]}]}, "only the role 'assistant'"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [ASK, ANSWER | {"thinking": "a", "reasoning": "b"}]}, "two different texts of reasoning"),
        ({"messages": [*said("system", "a"), ASK, ANSWER], "system": "b"}, "Keep one"),
        ({"messages": [ASK, ANSWER], "documents": "a page"}, "'documents' is the text"),
        ([ASK, ANSWER], "one message, not a conversation"),
        ({"chosen": [ASK, ANSWER]}, "data.messages_field"),
        ({"question": "a", "answer": "b"}, "'prompt' and 'completion'"),
        ({"prompt": "a", "reply": "b"}, "'prompt' and 'completion'"),
    ],
)
def test_what_has_no_one_meaning_is_refused_and_not_sent_to_plain_text(one, record, phrase):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 1: .*{phrase}") as raised:
        one(record)
    assert "text_field" not in str(raised.value)


TEXTS = st.sampled_from(["a list", 'say "so",\nthen', "é 猫", '{"a": 1}', "[1]", "42", "null", "<|im_end|>"])
# A struct has one order of fields for all rows, so each object has one field.
ARGUMENTS = st.one_of(
    st.just({}), st.fixed_dictionaries({"port": TEXTS}), st.fixed_dictionaries({"at": st.lists(st.integers(0, 9))})
)


@st.composite
def records(draw):
    messages = said("system", draw(TEXTS)) if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 2))):
        messages += said("user", draw(TEXTS))
        if calls := [
            call(draw(st.sampled_from(["tide", "bus"])), **each) for each in draw(st.lists(ARGUMENTS, max_size=2))
        ]:
            messages += [calling(*calls), *({"role": "tool", "content": draw(TEXTS)} for _ in calls)]
        more = draw(st.sampled_from([{}, {"weight": 0}, {"reasoning_content": "so it is"}]))
        messages.append({"role": "assistant", "content": draw(TEXTS), **more})
    tools = draw(st.lists(st.sampled_from([tool("tide", "port"), tool("bus", "at")]), max_size=2, unique_by=str))
    return {"messages": messages} | ({"tools": tools} if tools else {})


def in_openais_form(record):
    def message(each):
        functions = [call["function"] for call in each.get("tool_calls", [])]
        calls = [{"function": one | {"arguments": json.dumps(one["arguments"])}} for one in functions]
        parts = [{"type": "text", "text": text} for text in (each["content"][:1], each["content"][1:])]
        return each | {"content": None if calls else parts, "tool_calls": calls or None}

    return {"messages": [*map(message, record["messages"])], "tools": record.get("tools", [])}


def in_sharegpts_form(record):
    def message(each):
        rest = {name: value for name, value in each.items() if name in ("weight", "reasoning_content")}
        if "tool_calls" in each:
            return {"from": "function_call", "value": json.dumps([call["function"] for call in each["tool_calls"]])}
        return {"from": roles[each["role"]], "value": each["content"], **rest}

    roles, messages = {"user": "human", "assistant": "gpt", "tool": "observation"}, record["messages"]
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    turns = [message(each) for each in messages if each["role"] != "system"]
    return {"conversations": turns, "system": system, "tools": json.dumps(record.get("tools"))}


CHATS = [ChatEncoder(with_template(tokenizer_from(tokenizer_files()), each)) for each in ("chatml", template("qwen3"))]


@settings(max_examples=15, deadline=None)
@given(rows=st.lists(records(), min_size=1, max_size=3))
def test_every_form_of_storage_gives_the_same_tokens(tmp_path_factory, rows):
    def tokens(conversations):
        return [(ids, masked.tolist()) for chat in CHATS for ids, masked in map(chat.encode, conversations)]

    folder, expected = tmp_path_factory.mktemp("forms"), tokens(rows)
    files = [as_json_type(folder / name, rows) for name in ("typed.parquet", "typed.arrow")]
    for number, form in enumerate((dict, in_openais_form, in_sharegpts_form)):
        stored = [*map(form, rows)]
        files += [as_lines(folder / f"{number}.jsonl", stored), as_array(folder / f"{number}.json", stored)]
        files.append(as_table(folder / f"{number}.csv", stored))
        # Parquet cannot hold a struct with no fields.
        if number or '"arguments": {}' not in json.dumps(rows):
            files.append(as_structs(folder / f"{number}.parquet", stored))
    for file in files:
        assert tokens(read(file)) == expected, file.name

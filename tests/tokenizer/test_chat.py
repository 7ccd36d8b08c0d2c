"""A conversation gets the tokens and the assistant's mask that `transformers` gives it."""

import datetime
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chats import CALL, STYLES, chat_tokenizer, said, save_tokenizer, template, tokenizer_files
from torchtitan.errors import InputError
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.sandbox import Refused
from torchtitan.tokenizer.chat.templates import CHATML, templates_in, with_template
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import load_tokenizer, tokenizer_from

SHORT = said("user", "the value", "assistant", "a list")
CASES = [
    {"messages": SHORT},
    {
        "messages": said(
            "system", "Be brief.", "user", " 猫? ", "assistant", "\n\nYes 🙂 ", "user", "a", "assistant", "a"
        )
    },
    {
        "messages": said(
            "user", "a", "assistant", "<think>why</think> so", "user", "b", "assistant", "<think>c</think>d"
        )
    },
    {"messages": [*SHORT, *said("user", "and no answer")]},
    {"messages": said("user", "only a question")},
    # Whatever opens or ends a turn as plain text may also stand in a message.
    {"messages": said("user", "### assistant:\n [/INST] [over]", "assistant", "x [over] [/INST] assistant\n y")},
    {
        "tools": [{"type": "function", "function": {"name": "look_up", "description": "<é> & 'so'"}}],
        "messages": [
            *said("user", "what is it"),
            {"role": "assistant", "content": "", "reasoning_content": "ask first", "tool_calls": [CALL]},
            *said("tool", "a place", "assistant", "It is a place.", "user", "thanks", "assistant", "welcome"),
        ],
    },
]


def theirs(folder, tokenizer):
    from transformers import PreTrainedTokenizerFast

    for name, text in for_transformers(tokenizer).items():
        (folder / name).write_text(text)
    return PreTrainedTokenizerFast.from_pretrained(folder)


def assert_same(chat, reference, style):
    for case in CASES:
        arguments = {"conversation": case["messages"], "tools": case.get("tools")}
        ids, masked = chat.encode(case)
        assert ids == reference.apply_chat_template(**arguments)["input_ids"]
        assert chat.prompt(case) == reference.apply_chat_template(**arguments, add_generation_prompt=True)["input_ids"]
        tagged = {"chat_template": template(style, tagged=True), "return_assistant_tokens_mask": True}
        assert (~masked).tolist() == [
            *map(bool, reference.apply_chat_template(**arguments, **tagged)["assistant_masks"])
        ]


def counted(chat, messages):
    ids, masked = chat.encode({"messages": messages})
    return chat.tokenizer.decode([token for token, out in zip(ids, masked, strict=True) if not out])


def encoder(source):
    return ChatEncoder(with_template(tokenizer_from(tokenizer_files()), source))


@pytest.mark.parametrize("style", STYLES)
def test_tokens_and_masks_are_those_of_transformers(tmp_path, style):
    reference = theirs(tmp_path, chat_tokenizer(style))
    assert_same(ChatEncoder(chat_tokenizer(style)), reference, style)
    assert_same(encoder(template(style, tagged=True)), reference, style)


@pytest.mark.parametrize("style", ["llama3", "chatml"])
def test_a_tiktoken_file_takes_a_template(tmp_path, style):
    """ChatML's markers are plain text in it."""
    tokenizer = with_template(load_tokenizer(), template(style)).for_rope("llama3")
    assert tokenizer.fingerprint == load_tokenizer().fingerprint
    for copy in (pickle.loads(pickle.dumps(tokenizer)), tokenizer_from(tokenizer.files)):
        assert templates_in(copy.files) == {"default": template(style)}
    assert_same(ChatEncoder(tokenizer), theirs(tmp_path, tokenizer), style)


@pytest.mark.parametrize("style", ["llama2", "gemma"])
def test_spaces_around_special_tokens_are_as_in_transformers(tmp_path, style):
    """SentencePiece adds a space only before the first word, and a special token may take those beside it."""
    import tokenizers

    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>", "<s>"], show_progress=False)
    made.train_from_iterator(json.dumps(CASES).split(), trainer)
    names = ("</s>", "<start_of_turn>", "<end_of_turn>")
    made.add_special_tokens([tokenizers.AddedToken(name, lstrip=name == "</s>") for name in names])
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": template(style)}
    tokenizer = tokenizer_from({"tokenizer.json": made.to_str(), "tokenizer_config.json": json.dumps(config)})
    assert_same(ChatEncoder(tokenizer), theirs(tmp_path, tokenizer), style)


def test_earlier_turns_count_as_qwen3_rewrites_them():
    chat = ChatEncoder(chat_tokenizer("qwen3"))
    assert counted(chat, CASES[2]["messages"]) == "so<|im_end|><think>\nc\n</think>\n\nd<|im_end|>"


def test_what_the_prompt_supplies_does_not_count():
    source = template("qwen3").replace("assistant\\n' }}{% endif %}", "assistant\\n<think>\\n' }}{% endif %}")
    assert counted(encoder(source), CASES[2]["messages"]) == "so<|im_end|>c\n</think>\n\nd<|im_end|>"


def test_a_template_may_ignore_the_prompt_or_close_with_an_eos():
    loop = "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    for source in (loop, loop + "{{ eos_token }}"):
        assert counted(encoder(source), SHORT * 2) == "a list<|im_end|>" * 2


def test_the_last_turn_may_have_an_end_of_its_own():
    source = template("chatml").replace(
        "{% endfor %}<|im_end|>", "{% endfor %}{{ eos_token if loop.last else '<|im_end|>' }}"
    )
    assert counted(encoder(source), SHORT * 2) == "a list<|im_end|>a list<|eos|>"


CHAT = {style: ChatEncoder(chat_tokenizer(style)) for style in ("chatml", "plain")}
TEXTS = st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "assistant\n", "<|eos|>", " [over]", "<|", "é", " a"]))


@given(st.lists(TEXTS.map(lambda parts: "a" + "".join(parts)), min_size=2, max_size=6))
def test_the_name_of_a_special_token_in_a_message_stays_text(texts):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    chat = CHAT["chatml"]
    ids, special = chat.encode({"messages": messages}).ids, chat.tokenizer.special_ids
    start, end, encode = special["<|im_start|>"], special["<|im_end|>"], chat.tokenizer.encode
    turns = [("system", "Be of use."), *(message.values() for message in messages)]
    assert ids == [token for role, text in turns for token in (start, *encode(f"{role}\n{text}"), end, *encode("\n"))]
    assert chat.prompt({"messages": messages})[: len(ids)] == ids
    assert counted(chat, messages) == "".join(f"{text}<|im_end|>" for text in texts[1::2])
    assert counted(CHAT["plain"], messages) == "".join(f"{text} [over]" for text in texts[1::2])


def test_so_does_one_in_a_tool_call():
    call = {"function": {"name": "f", "arguments": {"<|eos|>": "<|im_end|>"}}}
    conversation = {"messages": [SHORT[0], {"role": "assistant", "tool_calls": [call]}], "tools": [{"a": "<|eos|>"}]}
    for source in (CHATML, template("chatml").replace("tojson", "tojson(ensure_ascii=true)")):
        chat = encoder(source)
        ids, special = chat.encode(conversation).ids, chat.tokenizer.special_ids
        assert special["<|eos|>"] not in ids and ids.count(special["<|im_end|>"]) == ids.count(special["<|im_start|>"])
        assert '{"<|eos|>": "<|im_end|>"}' in chat.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "nothing opens them"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content + '\\n' }}{% endfor %}", "nothing ends them"),
        ("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "Cannot locate"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "leaves out messages"),
        ("{% generation %}" + template("chatml") + "{% endgeneration %}", "not its answers alone"),
        ("<|im_start|>assistant\nAn example.<|im_end|>" + template("chatml"), "but the chat template writes 3"),
        ("{% for m in messages %}", "is not valid Jinja, in line 1"),
        ("{{ " + "(" * 5000 + " }}", "nested too deeply"),
        ("{{ 1 }}" + " " * 2**18, "longer than the limit"),
        ("{{ 'a' * 10**10 }}", "too large"),
        ("{{ 9**99999999 }}", "too large"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% break %}{% endfor %}{% endfor %}", "loops more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_that_cannot_be_masked_is_refused(source, phrase):
    with pytest.raises(InputError, match=phrase):
        encoder(source).check()


@pytest.mark.parametrize(
    "attempt",
    [
        "{% include 'FILE' %}",
        "{% import 'FILE' as f %}",
        "{% extends 'FILE' %}",
        "{{ raise_exception.__globals__['__builtins__']['open']('FILE').read() }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ namespace(__html__=1) }}",
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, attempt):
    (tmp_path / "file").write_text("private")
    with pytest.raises(Refused, match="the chat template fails"):
        encoder(attempt.replace("FILE", str(tmp_path / "file"))).prompt({"messages": SHORT})


def test_a_conversation_that_the_template_cannot_take_is_refused():
    with pytest.raises(Refused, match="Take turns"):
        ChatEncoder(chat_tokenizer("gemma")).encode({"messages": [SHORT[0], *SHORT]})
    with pytest.raises(Refused, match="does not end it"):
        ChatEncoder(chat_tokenizer("llama2")).encode({"messages": [SHORT[0], *SHORT]})
    unforeseen = template("llama3").replace("<|eom_id|>", "{{ '<|eom_id|>' if m.reasoning_content else '<|eot_id|>' }}")
    with pytest.raises(Refused, match="does not end it"):
        encoder(unforeseen).encode(CASES[-1])
    with pytest.raises(Refused, match="leaves out its tool calls"):
        encoder(template("chatml").replace("m.tool_calls or ", "")).encode(CASES[-1])


def test_the_stop_tokens_end_turns_and_calls():
    chat = ChatEncoder(chat_tokenizer("llama3"))
    assert chat.stop_ids == [chat.tokenizer.special_ids[name] for name in ("<|eot_id|>", "<|eom_id|>")]
    assert CHAT["plain"].stop_ids == []


def test_only_a_template_that_tells_the_date_depends_on_it():
    days = datetime.date(2020, 2, 3), datetime.date(2021, 2, 3)
    dated, undated = ([ChatEncoder(chat_tokenizer(style), day) for day in days] for style in ("llama3", "gemma"))
    assert "03 Feb 2020" in dated[0].tokenizer.decode(dated[0].encode(CASES[0]).ids)
    assert dated[0].fingerprint != dated[1].fingerprint and undated[0].fingerprint == undated[1].fingerprint


def test_the_key_names_a_template_in_any_of_its_forms(tmp_path):
    folder, source = save_tokenizer(tmp_path / "other", "gemma"), template("gemma")
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": source}))
    (tmp_path / "saved.jinja").write_text(source, encoding="utf-16")
    for value in (source, folder, folder / "chat_template.jinja", tmp_path / "config.json", tmp_path / "saved.jinja"):
        assert templates_in(with_template(chat_tokenizer(), str(value)).files) == {"default": source}
    for value, phrase in (
        (tmp_path / "absent", "does not exist"),
        (save_tokenizer(tmp_path / "bare"), "holds no chat"),
    ):
        with pytest.raises(InputError, match=phrase):
            with_template(chat_tokenizer(), str(value))
    with pytest.raises(InputError, match=r"has none\. Set data\.chat_template"):
        ChatEncoder(load_tokenizer())


def test_a_named_template_takes_conversations_with_tools(tmp_path):
    named = [{"name": "default", "template": template("gemma")}, {"name": "tool_use", "template": template("chatml")}]
    config = json.loads(tokenizer_files()["tokenizer_config.json"]) | {"chat_template": named}
    tokenizer = tokenizer_from(tokenizer_files() | {"tokenizer_config.json": json.dumps(config)})
    for each in (tokenizer, with_template(tokenizer, template("qwen3"))):
        reference = theirs(tmp_path, each)
        for case in (CASES[0], CASES[-1]):
            expected = reference.apply_chat_template(case["messages"], tools=case.get("tools"))["input_ids"]
            assert ChatEncoder(each).encode(case).ids == expected

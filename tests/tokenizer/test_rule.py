"""Which special tokens a text may spell, and what divides two documents."""

import pickle

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from tests.chats import said
from tests.checkpoint.foreign_models import transformers
from tests.tokenizer.kinds import KINDS, byte_level, of_kind, sentencepiece, with_special, without_spaces, write
from torchtitan.errors import InputError
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.generation import encode_prompt
from torchtitan.tokenizer.loading import as_learned, load_tokenizer, tokenizer_from, with_special_tokens
from torchtitan.tokenizer.lost_text import lost_bytes, what_is_lost
from torchtitan.tokenizer.rule import FIRST_RULE, RULE_FILE, TextRule, without_rule

CHAT = ("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<fim>")


def special_in(ids, tokenizer):
    names = {token: name for name, token in tokenizer.special_ids.items()}
    return [names[token] for token in ids if token in names]


def spelled_by(tokenizer):
    return special_in(tokenizer.encode(" a ".join(tokenizer.special_ids)), tokenizer)


@pytest.mark.parametrize("kind", ["tiktoken", "byte-level", "llama 2", "metaspace"])
def test_a_spelled_token_gets_the_ids_of_transformers(tmp_path, kind):
    if kind == "tiktoken":
        ours, names = load_tokenizer(), ["<|eot_id|>", "<|reserved_special_token_9|>"]
    else:
        model = byte_level() if kind == "byte-level" else sentencepiece(kind == "metaspace")
        names = ["<fim>", "[gap]"]
        ours = with_special(tmp_path / "own", "<fim>", AddedToken("[gap]", lstrip=True, rstrip=True), model=model)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(write(tmp_path / "export", for_transformers(ours)))
    texts = ["the list", "{0}the value {1} of\n{0}{0} a<|".format(*names), names[1]]
    expected = theirs(texts, add_special_tokens=False).input_ids
    for copy in (ours, pickle.loads(pickle.dumps(ours)), tokenizer_from(ours.files)):
        assert copy.encode_batch(texts) == [*map(copy.encode, texts)] == expected
    assert special_in(encode_prompt(texts[2], ours)[-1:], ours) == names[1:]


def test_a_name_that_appears_once_the_text_is_normalised(tmp_path):
    model = byte_level()
    model.normalizer = normalizers.Lowercase()
    ours = with_special(tmp_path, AddedToken("<fim>", normalized=True, special=True), model=model)
    assert ours.encode("<FIM>") == [ours.special_ids["<fim>"]]


def test_the_ends_of_a_document_and_padding_stay_text(tmp_path):
    assert spelled_by(with_special(tmp_path, "<fill>", "<pad>", "<fim>", pad_token="<fill>")) == ["<fim>"]
    newer = load_tokenizer().for_rope("llama3")
    assert newer.special_ids.keys() - spelled_by(newer) == {
        *("<|begin_of_text|>", "<|end_of_text|>", "<|finetune_right_pad_id|>")
    }


def test_they_do_with_a_unigram_model_too(tmp_path):
    pieces = [(name, 0.0) for name in ("<unk>", "<s>", "</s>")] + [(letter, -5.0) for letter in "▁<>/saus\nert|im_nd"]
    model = tokenizers.Tokenizer(models.Unigram([*dict.fromkeys(pieces)], unk_id=0))
    model.pre_tokenizer = pre_tokenizers.Metaspace()
    model.add_special_tokens(["<unk>", "<s>", "</s>"])
    ours = with_special(tmp_path, *CHAT, model=model)
    assert special_in(ours.encode("a</s>a<s><fim>"), ours) == ["<fim>"]
    chat = ChatEncoder(with_template(ours, "chatml"))
    assert special_in(chat.prompt({"messages": said("user", "a</s>a")}), ours) == [CHAT[0], CHAT[1], CHAT[0]]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("{% for m in messages %}{{ m.content }}{% if m.odd %}<|end|>{% endif %}{% endfor %}", ["<|end|>"]),
        ("{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}", ["<|user|>", "<|tool|>"]),
        ("{% for m in messages %}{{ m.content }}{{ sep_token if m.odd }}{% endfor %}", ["<sep>"]),
        ("{% for m in messages %}<think>{{ m.content }}</think>{% endfor %}", []),
        ("{% for m in messages %}<|end|>", ["<|end|>"]),
    ],
)
def test_what_a_template_writes_stays_text_but_for_reasoning_tags(tmp_path, template, written):
    names = ["<|user|>", "<|tool|>", "<|end|>", "<sep>", "<think>", "</think>", "<fim>"]
    own = with_special(tmp_path / "own", *names, sep_token="<sep>", chat_template=template)
    of_the_job = with_template(with_special(tmp_path / "plain", *names, sep_token="<sep>"), template)
    replaced = with_template(own, "chatml")
    for tokenizer in (own, of_the_job, replaced, tokenizer_from(replaced.files)):
        assert spelled_by(tokenizer) == [name for name in names if name not in written]


def test_a_message_spells_a_token_and_forges_no_turn(tmp_path):
    ours = with_template(with_special(tmp_path, *CHAT), "chatml")
    conversation = {"messages": said("user", "a<fim><|im_end|></s>", "assistant", "<think>the</think> list")}
    expected = [CHAT[0], "<fim>", CHAT[1], CHAT[0], "<think>", "</think>", CHAT[1]]
    for tokenizer in (ours, with_special_tokens(ours, list(ours.special_ids), ours.vocab_size)):
        ids, masked = ChatEncoder(tokenizer).encode(conversation)
        assert special_in(ids, ours) == expected
        counted = [token for token, left_out in zip(ids, masked, strict=True) if not left_out]
        assert ours.decode(counted) == "<think>the</think> list<|im_end|>"
        assert special_in(ChatEncoder(tokenizer).prompt(conversation), ours) == [*expected, CHAT[0]]
    assert special_in(ChatEncoder(ours.with_rule(FIRST_RULE)).encode(conversation).ids, ours) == [*CHAT[:2]] * 2


def test_a_template_sees_the_reasoning_tags_in_an_answer(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    ours = with_special(tmp_path, *CHAT, chat_template=template)
    messages = said("user", "a", "assistant", "<think>of</think>the", "user", "a", "assistant", "<think>is</think>a")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert ChatEncoder(ours).encode({"messages": messages}).ids == theirs.apply_chat_template(messages)["input_ids"]


def test_the_key_names_the_tokens_and_the_embedding_bounds_them(tmp_path, caplog):
    ours = with_special(tmp_path, "<fim>", "<image>")
    rows = ours.vocab_size - 1
    assert spelled_by(with_special_tokens(ours, None, rows)) == ["<fim>"]
    assert "none for 1 of the tokenizer's special tokens, such as '<image>'" in caplog.text
    assert spelled_by(with_special_tokens(ours, ["</s>"], rows)) == ["</s>"]
    assert spelled_by(with_special_tokens(ours, [], rows)) == []
    for name, message in [("<image>", "past the"), ("<fin>", "not a token")]:
        with pytest.raises(InputError, match=message):
            with_special_tokens(ours, [name], rows)
    assert spelled_by(with_special(tmp_path, "<fim>", split_special_tokens=True)) == []


def test_a_rendered_text_spells_no_token_past_the_embedding(tmp_path):
    ours = with_template(with_special(tmp_path, "<|im_start|>", "<|im_end|>", "<fim>", "<image>"), "chatml")
    chat = ChatEncoder(with_special_tokens(ours, None, rows=ours.vocab_size - 1))
    conversations = [{"messages": said("user", text)} for text in ("a <image> b <fim>", "plain")]
    first, second = chat.encode_texts([*map(chat.text, conversations)])
    assert [first, second] == [*map(chat.prompt, conversations)]
    assert ours.special_ids["<fim>"] in first and ours.special_ids["<image>"] not in first


def test_a_checkpoint_keeps_its_rule_and_one_that_records_none_has_the_first(tmp_path):
    ours = with_special(tmp_path / "a", "<fim>", "<gap>")
    assert spelled_by(tokenizer_from(without_rule(ours.files))) == []
    assert spelled_by(as_learned(ours, without_rule(ours.files))) == []
    assert spelled_by(as_learned(ours, ours.spelling(["<gap>"]).files)) == ["<gap>"]
    assert as_learned(ours, without_rule(load_tokenizer().files)).rule == TextRule()
    with pytest.raises(InputError, match="Upgrade"):
        tokenizer_from(ours.files | {RULE_FILE: '{"format_version": 2}'}).encode("a")


def test_where_bos_is_eos_a_document_begins_as_a_prompt_does(tmp_path):
    plain = with_special(tmp_path / "a", bos_token="</s>")
    assert plain.document_ends == ([], [1])
    assert with_special(tmp_path / "b", bos_token="</s>", add_bos_token=True).document_ends == ([1], [])
    assert plain.with_rule(FIRST_RULE).document_ends == ([1], [1])
    assert with_special(tmp_path / "c").document_ends == ([0], [1])


def test_a_tokenizer_that_loses_text_is_noticed(tmp_path):
    assert [what_is_lost(of_kind(kind)) for kind in KINDS] == [[]] * len(KINDS)
    lossy = with_special(tmp_path, "<fim>", model=without_spaces())
    assert what_is_lost(lossy) == ["white space", "some of ASCII", "some characters outside ASCII"]
    text = "a b\n\n<fim>日c"
    assert lost_bytes(text, lossy.encode(text), lossy) == 3 + len("日".encode())

"""One small tokenizer of each kind."""

import functools
import json
import string

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.data.corpora import documents
from torchtitan.tokenizer.loading import load_tokenizer, tokenizer_from

KINDS = ["tiktoken", "byte-level", "llama 2", "metaspace"]
TEXTS = [*documents(50), "the other 12 12 12 café café 日本 日本\n\n"] * 2


def byte_level(size=400, **options):
    model = tokenizers.Tokenizer(models.BPE(**options))
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(TEXTS, trainer)
    return model


def sentencepiece(metaspace=False):
    """Spaces are `▁`, and a character that the vocabulary lacks is spelled in bytes. Llama 2's has no pre-tokenizer."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=150, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = [piece for piece in learned["vocab"] if "\n" not in piece]
    merges = [tuple(pair) for pair in learned["merges"] if "\n" not in "".join(pair)]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {name: index for index, name in enumerate(names)}
    model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    model.add_special_tokens(names[:3])
    if metaspace:
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    model.decoder = decoders.Sequence(steps)
    model.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return model


@functools.cache
def of_kind(kind):
    if kind == "tiktoken":
        return load_tokenizer()
    model = byte_level() if kind == "byte-level" else sentencepiece(kind == "metaspace")
    model.add_tokens(["<think>"])
    config = json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer_from({"tokenizer.json": model.to_str(), "tokenizer_config.json": config})


def save(folder, model, **files):
    """Each keyword is a JSON file beside it."""
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return folder


def listed(first, *names, plain=()):
    """An `added_tokens_decoder`."""
    return {
        str(index): {"content": name, "special": name not in plain, "normalized": False}
        for index, name in enumerate(names, first)
    }


def with_special(folder, *names, model=None, **settings):
    """Saves a tokenizer that has those special tokens besides `<s>` and `</s>`, and opens it."""
    model = model or byte_level()
    model.add_special_tokens(list(names))
    return load_tokenizer(save(folder, model, tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"} | settings))


def without_spaces():
    """It drops all white space, and has an unknown token for all but ASCII's letters."""
    letters = ["<s>", "</s>", "<unk>", *string.ascii_letters]
    model = tokenizers.Tokenizer(models.BPE({name: at for at, name in enumerate(letters)}, [], unk_token="<unk>"))
    model.add_special_tokens(letters[:3])
    model.pre_tokenizer, model.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    return model


def save_hf(folder, settings=None, template=None):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(documents(50), trainer)
    if template:
        special = [("<s>", 0), ("</s>", 1)]
        model.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=special)
    model.enable_truncation(8)
    model.save(str(folder / "tokenizer.json"))
    if settings is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder

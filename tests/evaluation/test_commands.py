"""`eval` and `generate`, as a user runs them, against `transformers`."""

import json
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.foreign_models import SCALED, TEXT, command, make_model, refusal, transformers
from tests.helpers import ROOT, flags, run, torchtitan
from torchtitan.tokenizer.generation import Echo
from torchtitan.tokenizer.loading import load_tokenizer

EXACT = ("--training.mixed_precision_param=float32", "--job.device=cpu")
PROMPTS = ["The function returns", "é", "A longer prompt than the others, with 123 numbers."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    options = {"rope_parameters": SCALED, "tie_word_embeddings": True, "eos_token_id": None}
    return folder, make_model(folder, tokenizer=True, **options)


@pytest.fixture
def report(capfd):
    def report(*words):
        capfd.readouterr()
        assert command(*words, "--json") == 0
        return json.loads(capfd.readouterr().out)

    return report


def their_score(model, tokens, seq_len):
    windows = [window for window in torch.tensor(tokens).split(seq_len + 1) if len(window) > 1]
    with torch.no_grad():
        logits = torch.cat([model(window[None, :-1]).logits[0] for window in windows])
    labels = torch.cat([window[1:] for window in windows])
    loss, accuracy = F.cross_entropy(logits, labels).item(), (logits.argmax(-1) == labels).double().mean().item()
    return {"loss": loss, "accuracy": accuracy, "tokens": len(labels)}


def their_greedy(model, ids, count, **options):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)[0, len(ids) :].tolist()


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("layout", [[], ["--parallelism.tensor_parallel_degree=2"]], ids=["one rank", "tp 2"])
def test_eval_gives_the_score_of_transformers(model, tmp_path, report, layout):
    folder, theirs = model
    # Its own choices follow some random tokens, so that the accuracy is neither 0 nor 1.
    tokens = [token for start in range(5) for token in [start, 9, 7, *their_greedy(theirs, [start, 9, 7], 9)]][:-4]
    np.save(tmp_path / "tokens.npy", tokens)
    expected = their_score(theirs, tokens, 11)
    found = report("eval", "--checkpoint", folder, "--data", tmp_path / "tokens.npy", "--seq-len=11", *EXACT, *layout)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert 0.5 < found["accuracy"] < 1 and found["perplexity"] == pytest.approx(math.exp(found["loss"]))


def test_eval_reads_text_with_the_checkpoints_tokenizer_and_takes_the_precision(model, tmp_path, report):
    (tmp_path / "held.txt").write_text(text := TEXT.replace("\r", ""))
    ours = load_tokenizer()
    expected = their_score(model[1], [ours.bos_id, *ours.encode(text.rstrip()), ours.eos_id], 128)
    words = ["eval", "--checkpoint", model[0], "--data", tmp_path / "held.txt"]
    exact, rounded = report(*words, *EXACT), report(*words, "--training.mixed_precision_param=bfloat16")
    assert (exact["loss"], exact["seq_len"]) == (pytest.approx(expected["loss"], abs=1e-5), 128)
    assert 1e-5 < abs(rounded["loss"] - exact["loss"]) < 0.1


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("options", [[], ["--no-cache"], ["--ranks=2"]], ids=["cached", "uncached", "tp 2"])
def test_greedy_generation_gives_the_tokens_of_transformers(model, report, options):
    words = [f"--prompt={prompt}" for prompt in PROMPTS]
    found = report(
        "generate", "--checkpoint", model[0], *words, "--temperature=0", "--max-new-tokens=40", *EXACT, *options
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model[0])
    padding = list(range(len(tokenizer), model[1].config.vocab_size))
    for prompt, sample in zip(PROMPTS, found["samples"], strict=True):
        assert sample["token_ids"] == their_greedy(model[1], tokenizer.encode(prompt), 40, suppress_tokens=padding)
        assert sample["text"] == tokenizer.decode(sample["token_ids"]) and len(set(sample["token_ids"])) > 5
    assert (found["text"], found["token_ids"]) == (found["samples"][0]["text"], found["samples"][0]["token_ids"])


def test_sampling_repeats_by_seed_stops_and_prints_the_same_text(model, report, capfd, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 1234)
    words = ["generate", "--checkpoint", model[0], "--prompt=Once", "--top-k=500", "--top-p=0.9", *EXACT]
    first = report(*words)
    words.append(f"--seed={first['seed']}")
    assert report(*words, "--ranks=2")["token_ids"] == first["token_ids"]
    assert report(*words, "--seed=-5")["token_ids"] != first["token_ids"]
    stop = first["token_ids"][9]
    stopped = report(*words, f"--stop-token={stop}", "--stop-token=<|eot_id|>")
    assert stopped["token_ids"] == first["token_ids"][: first["token_ids"].index(stop) + 1]
    assert stopped["text"] == load_tokenizer().decode(stopped["token_ids"][:-1])
    assert command(*words) == 0
    assert capfd.readouterr().out == f"Once{first['text']}\n"


def test_the_prompt_gets_a_bos_only_if_its_tokenizer_adds_one(model, tmp_path, report):
    for file in model[0].glob("tokenizer*"):
        document = json.loads(file.read_text())
        (tmp_path / file.name).write_text(
            json.dumps(document | {"post_processor": None} if "model" in document else document)
        )
    words = ["generate", "--checkpoint", model[0], "--prompt=a", "--prompt=", "--max-new-tokens=1"]
    for more, expected in (([], [2, 1]), ([f"--model.tokenizer_path={tmp_path}"], [1, 1])):
        assert [sample["prompt_tokens"] for sample in report(*words, *more)["samples"]] == expected


@given(st.text(st.characters(codec="utf-8", exclude_characters="\N{REPLACEMENT CHARACTER}")))
def test_a_character_is_printed_whole_as_soon_as_it_is_complete(text):
    tokenizer, pieces = load_tokenizer(), []
    echo = Echo(tokenizer, tokenizer.encode("🎉🎉🎉"))
    echo.write = pieces.append
    for token in tokenizer.encode(text):
        echo.add(token)
    assert "".join(pieces) == text


def test_eval_notes_the_flags_that_others_overrule(tmp_path, capsys):
    words = [
        "eval",
        "--checkpoint",
        tmp_path,
        "--data=a.txt",
        "--validation.dataset=c4",
        "--training.global_batch_size=2",
    ]
    assert "note: validation.dataset, training.global_batch_size: no" in refusal(capsys, *words)
    assert "note: validation.dataset: no" in refusal(capsys, *words, "--validation.steps=1")


def test_wrong_input_is_named(model, tmp_path, capsys):
    make_model(tmp_path / "bare")
    (tmp_path / "held.txt").write_text("Some text.")
    generate, evaluate = (
        ["generate", "--prompt=a", "--checkpoint"],
        ["eval", f"--data={tmp_path}/held.txt", "--checkpoint"],
    )
    for words, message in [
        ([*generate, tmp_path / "gone"], "gone is not a checkpoint"),
        ([*generate, tmp_path / "bare"], "has no tokenizer"),
        ([*evaluate, tmp_path / "bare"], "has no tokenizer"),
        ([*evaluate, tmp_path / "bare", f"--model.tokenizer_path={model[0]}"], "more than the 101 rows"),
        ([*evaluate, model[0], "--model.n_layers=3"], "model.n_layers is 3 here, but 2"),
        ([*evaluate, model[0], "--model.flavor=8B"], "model.dim is 4096 here, but 24"),
        ([*evaluate, model[0], "--data=gone.txt"], "--data"),
        ([*generate, model[0], "--temperature=-1"], "--temperature -1.0"),
        ([*generate, model[0], "--stop-token=two words"], "--stop-token 'two words'"),
        ([*generate, model[0], "--prompt=\udcff"], "not UTF-8"),
        ([*generate, model[0], "--ranks=4"], "does not divide"),
        ([*generate, model[0], "--ranks=2", "--parallelism.tensor_parallel_degree=1"], "Give one of them"),
        (["generate", "--checkpoint", model[0]], "Give --prompt"),
    ]:
        assert message in refusal(capsys, *words)


@pytest.mark.slow
def test_the_inherited_script_generates_from_a_runs_newest_checkpoint(tmp_path, report):
    job = flags(
        model__vocab_size=None, steps=2, checkpoint__enable=True, checkpoint__interval=1, dump=tmp_path / "outputs"
    )
    assert command("train", *job) == 0
    (tmp_path / "my prompt").write_text(prompt := "--it's $HOME `x`")
    options = ["--max_new_tokens=5", "--batch_size", "2", "--top_k=50", "--seed=1", "--temperature=0.7", *EXACT]
    script = [ROOT / "scripts" / "generate" / "run_llama_generate.sh", "--prompt=my prompt", "--deterministic", "--out"]
    result = run([*script, *options], cwd=tmp_path, NGPU="2", PROMPT="overridden")
    assert result.returncode == 0, result.stderr
    words = ["--max-new-tokens=5", "--samples=2", "--top-k=50", "--seed=1", "--temperature=0.7", f"--prompt={prompt}"]
    expected = report("generate", "--checkpoint", tmp_path / "outputs" / "checkpoint" / "step-2", *words, *EXACT)
    assert json.loads(result.stdout)["samples"] == expected["samples"] and len(expected["samples"]) == 2


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_scores_and_writes_as_under_transformers(tmp_path):
    name, online = "HuggingFaceTB/SmolLM2-135M", {"HF_HUB_OFFLINE": "0"}
    fetch = (
        f"import huggingface_hub as h; print(h.snapshot_download({name!r}, allow_patterns=['*.json', '*.safetensors']))"
    )
    if (fetched := run([sys.executable, "-c", fetch], timeout=900, **online)).returncode:
        pytest.skip(f"cannot fetch {name}: {fetched.stderr.splitlines()[-1]}")
    folder = fetched.stdout.strip()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # AutoTokenizer would drop this file's rule that splits digits off, and encode "\n\n1" otherwise.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def ours(*words):
        result = torchtitan(*words, "--checkpoint", name, "--json", *EXACT, timeout=900, **online)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    text = (ROOT / "LICENSE").read_text().rstrip()
    (tmp_path / "held.txt").write_text(text)
    expected = their_score(theirs, [*tokenizer.encode(text), tokenizer.eos_token_id], 128)  # its BOS is its EOS
    found = ours("eval", "--data", tmp_path / "held.txt", "--seq-len=128")
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    prompts = ["The capital of France is", "def fibonacci(n):\n    if n"]
    found = ours("generate", *(f"--prompt={prompt}" for prompt in prompts), "--temperature=0", "--max-new-tokens=32")
    for prompt, sample in zip(prompts, found["samples"], strict=True):
        assert sample["token_ids"] == their_greedy(theirs, tokenizer.encode(prompt), 32)


def test_a_stop_token_is_named_by_its_text(model, report, capfd):
    words = ["generate", "--checkpoint", model[0], "--prompt=Once", "--seed=1", "--max-new-tokens=12", *EXACT]
    ids, tokenizer = report(*words)["token_ids"], load_tokenizer()
    at = next(at for at, token in enumerate(ids) if at > 3 and tokenizer.decode([token]).isascii())
    stopped = report(*words, f"--stop-token-text={tokenizer.decode([ids[at]])}", "--stop-token-text=7")
    assert stopped["token_ids"] == ids[: at + 1]
    assert "use --stop-token-text" in refusal(capfd, *words, "--stop-token=99999")
    assert "'two tokens' should be the text of one token" in refusal(capfd, *words, "--stop-token=two tokens")

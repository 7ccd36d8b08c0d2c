"""`torchtitan data show` starts quickly where there is no checkpoint to open."""

import json
import sys

from tests.chats import said
from tests.data.corpora import documents, save_jsonl
from tests.helpers import run

SHOW_EACH = """
import json, sys
from torchtitan.commands.main import run
statuses = [run(["data", "show", "--step=2", "--sample=1", *flags]) for flags in json.loads(sys.argv[1])]
print(statuses, "torch" in sys.modules)
"""


def test_it_imports_no_torch_without_a_checkpoint(tmp_path):
    save_jsonl(text := tmp_path / "text.jsonl", documents(200))
    records = ({"messages": said("user", "a question", "assistant", f"answer {number}")} for number in range(200))
    (chats := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    job = [f"--job.dump_folder={tmp_path}", f"--data.cache_dir={tmp_path / 'cache'}", "--debug.seed=0"]
    job += ["--training.seq_len=128", "--checkpoint.enable", "--data.chat_template=chatml", "--training.dataset="]
    cases = [
        [*job, f"--training.dataset_path={path}", f"--data.streaming={streams}"]
        for path in (text, chats)
        for streams in ("false", "true")
    ]
    result = run([sys.executable, "-c", SHOW_EACH, json.dumps(cases)])
    assert result.stdout.endswith("[0, 0, 0, 0] False\n") and result.stdout.count("=== Sample 1") == 4, result.stderr

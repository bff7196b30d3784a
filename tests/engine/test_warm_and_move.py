"""A document's life on real engines: it is warmed, moved to another engine's folder, and erased.

The model has sliding windows, so it hits only where a window was saved.
"""

from types import SimpleNamespace

import pytest

from tests.command_line import ucm
from tests.engine.models import save_model, save_tokenizer, tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import close

pytestmark = pytest.mark.engine

# A prompt goes on for more than a block after its system message.
TEMPLATE = "{% for m in messages %}t5 {{ m['content'] }} {{ 't6 ' * 130 }}{% endfor %}t7"


def words(count, seed):
    return " ".join(f"t{token}" for token in tokens(count, seed))


def start(model, folder):
    settings = {"cpu_size": "64MiB", "disk_path": str(folder / "kv"), "disk_size": "1GB"}
    arguments = ["--dtype", "float32", "--api-key", "key", "--chat-template", TEMPLATE]
    arguments += ["--chat-template-content-format", "string"]
    folder.mkdir()
    engine = PreloadedEngine(str(model), settings, folder / "log", arguments)
    engine.headers["Authorization"] = "Bearer key"
    return engine


def chat(engine, document, label):
    """Ask about the document. Returns the answer, and the tokens that UCM loaded from each tier."""
    engine.forget()
    messages = [{"role": "system", "content": document}, {"role": "user", "content": words(9, 2)}]
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True}
    body["kv_transfer_params"] = {"label": label, "max_offload_tokens": 0}
    before = engine.hits()
    (choice,) = engine.post("/v1/chat/completions", body)["choices"]
    loaded = {tier: count - before[tier] for tier, count in engine.hits().items()}
    steps = choice["logprobs"]["content"]
    answer = SimpleNamespace(
        tokens=[s["token"] for s in steps], logprobs=[s["logprob"] for s in steps]
    )
    return answer, {tier: count for tier, count in loaded.items() if count}


def test_a_warmed_document_hits_in_chats_also_after_a_move_until_it_is_erased(tmp_path):
    model = save_model(tmp_path / "model", "gemma2")
    save_tokenizer(model)
    document = words(700, 1)
    (tmp_path / "contract.txt").write_bytes(f"{document}\r\n".encode("utf-16"))
    archive = tmp_path / "contract.tar"
    label = ["--label", "contract"]

    with start(model, tmp_path / "old") as engine:
        flags = ["--url", f"{engine.url}/v1", "--api-key", "key", "--json", *label]
        (row,) = ucm("warm", *flags, tmp_path / "contract.txt").json["files"]
        assert (row["stored_tokens"], row["tier"]) == (640, "memory")
        hit, loaded = chat(engine, document, "contract")
        assert loaded == {"memory": 640}
        ucm("export", archive, "--disk-path", tmp_path / "old/kv", *label)

    with start(model, tmp_path / "new") as engine:
        disk = ["--disk-path", tmp_path / "new/kv"]
        cold, loaded = chat(engine, document, "contract")
        assert not loaded and close(hit, cold)
        ucm("import", archive, *disk)
        assert chat(engine, document, "contract") == (hit, {"disk": 640})

        assert ucm("clear", "--yes", "--json", *disk, *label).json["matched"]
        assert chat(engine, document, "contract") == (cold, {})
        assert ucm("ls", "--json", *disk).json == []
        assert "unexpected" not in engine.log.read_text()

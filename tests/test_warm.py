"""`ucm warm`: its files, its URL and its errors. tests/engine/test_warm_and_move.py has hits."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ucm import cli
from ucm.bench.engine import free_port
from ucm.cli.warm import prefill, prompts

DOCUMENT = 'Café "menu"\n\n{soup} \\ bread\n'
CHAT = {"messages": [{"role": "user", "content": "Café, please"}]}


class StandIn(BaseHTTPRequestHandler):
    """Answers as vLLM with UCM does, with a token for each character."""

    def do_GET(self):
        self.answer({"data": [{"id": "base"}, {"id": "adapter"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body.get("prompt") or "|".join(each["content"] for each in body["messages"])
        params = body.get("kv_transfer_params", {})
        if self.path == "/tokenize":
            self.answer({"tokens": list(map(ord, text))})
        elif "check_receipt" in params:
            tiers = ["absent" if "lost" in key else "disk" for key in params["check_receipt"]]
            self.answer({"kv_transfer_params": {"ucm_tiers": tiers}})
        elif "too long" in text:
            self.answer({"error": {"message": "over the maximum context length"}}, 400)
        else:
            self.server.prefills.append(body)
            receipt = {"tokens": params.get("max_offload_tokens", len(text)), "keys": [str(text)]}
            reply = {"ucm_receipt": receipt} if "no UCM" not in text else None
            self.answer({"usage": {"prompt_tokens": len(text)}, "kv_transfer_params": reply})

    def answer(self, body, status=200):
        if self.headers["Authorization"] != "Bearer key":
            status = 401
        elif self.path.startswith("/moved"):
            status = 302
        elif self.path not in self.server.paths:
            status = 404
        self.send_response(status)
        if status == 302:
            self.send_header("Location", "/v1/models")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key\n")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(prefill, "SETTLE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.prefills = []
        server.paths = {"/tokenize", "/v1/models", "/v1/completions", "/v1/chat/completions"}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def warm(engine, tmp_path, monkeypatch, capsys):
    """Saves the files that it is given by their names, and runs the command on them."""
    monkeypatch.chdir(tmp_path)

    def warm(files, *flags, exits=0):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        assert cli.main(["warm", "--url", engine.url, *flags, *files]) == exits
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return warm


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_document_is_the_same_however_it_was_saved(warm, engine, encoding, newline):
    flags = ["--encoding", encoding] if encoding == "cp1252" else []
    data = DOCUMENT.replace("\n", newline).encode(encoding)
    (row,) = warm({"a b.txt": data}, "--json", *flags)["files"]
    (request,) = engine.prefills
    assert request["messages"][0] == {"role": "system", "content": DOCUMENT}
    assert (row["stored_tokens"], row["tier"]) == (len(DOCUMENT.rstrip()) - 2, "disk")


@pytest.mark.parametrize(
    "text",
    [
        f"{json.dumps(CHAT)}\r\n\r\n{json.dumps(CHAT, ensure_ascii=False)}",
        "\ufeff" + json.dumps([CHAT, CHAT], indent="\t"),
        json.dumps(CHAT, indent=2) * 2,
        f"{json.dumps(CHAT['messages'])}\n" * 2,
        f"{json.dumps({'custom_id': '1', 'body': CHAT | {'stream': True, 'n': 3}})}\n" * 2,
    ],
    ids=["lines", "a list", "indented", "bare messages", "a batch"],
)
def test_requests_are_the_same_in_every_form(warm, engine, text):
    assert "Stored: 2 of 2 prompts, with 24 tokens" in warm({"chats.JSONL": text})
    added = {"model": "base", "max_tokens": 1, "kv_transfer_params": {"receipt": True}}
    assert engine.prefills == [CHAT | added] * 2


@pytest.mark.parametrize("batch", [["first", "second"], [[1, 2, 3], [4, 5]]], ids=["text", "ids"])
def test_each_of_a_requests_several_prompts_is_warmed(warm, engine, batch):
    request = {"prompt": batch, "cache_salt": "team"}
    assert "Stored: 2 of 2 prompts" in warm({"a.json": json.dumps(request)}, "--concurrency", "1")
    sent = [(each["prompt"], each["cache_salt"]) for each in engine.prefills]
    assert sent == [(prompt, "team") for prompt in batch]


def test_flags_fill_in_what_a_request_lacks(warm, engine):
    own = CHAT | {"model": "base", "cache_salt": "own", "kv_transfer_params": {"label": "own"}}
    flags = ["--model", "adapter", "--salt", "team", "--label", "a", "--pin-seconds", "9"]
    nulls = CHAT | {"model": None, "cache_salt": None, "kv_transfer_params": {"label": None}}
    routed = CHAT | {"vllm_xargs": {"ucm_label": "own"}}
    requests = [CHAT, own, nulls, routed]
    warm({"a.jsonl": json.dumps(requests)}, "--concurrency", "1", *flags)
    sent = [(r["model"], r["cache_salt"], r["kv_transfer_params"]) for r in engine.prefills]
    params = {"pin_seconds": 9, "receipt": True}
    assert sent == [
        ("adapter", "team", params | {"label": ["a"]}),
        ("base", "own", params | {"label": "own"}),
        ("adapter", "team", params | {"label": ["a"]}),
        ("adapter", "team", params),
    ]


def test_only_what_later_requests_share_is_stored(warm, engine, tmp_path):
    messages = [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "<{document}>?"},
    ]
    (tmp_path / "template").write_text(json.dumps({"messages": messages, "tools": []}))
    warm({"a.json": DOCUMENT}, "--template", "template")
    warm({"b.json": json.dumps(messages[:1])})
    document, opening = engine.prefills
    assert document["messages"][1]["content"] == f"<{DOCUMENT}>?" and document["tools"] == []
    limits = [each["kv_transfer_params"]["max_offload_tokens"] for each in (document, opening)]
    assert limits == [len(f"Rules|<{DOCUMENT.rstrip()}") - 2, len("Rules|") - 2]


def test_it_warns_if_it_cannot_find_the_documents_end(warm, engine):
    engine.paths.remove("/tokenize")
    assert "may hit only whole chunks" in warm({"a.txt": DOCUMENT})


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.txt", DOCUMENT.encode("cp1252"), "--encoding cp1252"),
        ("a.pdf", b"%PDF-1.7 ...", "it is no text file"),
        ("a.txt", " \n", "it is empty"),
        ("a.txt", "It is too long.", "400: over the maximum context length"),
        ("a.txt", "It gets lost.", "1 of its 1 chunks were not saved"),
        ("a.txt", "It meets no UCM.", "not from an engine that runs"),
        ("a.jsonl", json.dumps(CHAT) + "\n\n{oops}", "line 3 is no JSON"),
        ("a.jsonl", json.dumps(CHAT) + '\n\n{"text": 1}', 'line 3: it has neither "messages"'),
        ("a.jsonl", '\n{"prompt": "too long"}', "line 2: http"),
        ("a.jsonl", '{"prompt": ["a", null]}', 'prompt 2 in line 1: its "prompt" is neither'),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "it holds no request"),
        ("[red]\x1b.txt", b"a\0b\0\0\0\0\0", "it is no text file"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named_and_the_others_are_warmed(warm, name, content, cause):
    printed = warm({name: content, "good.txt": DOCUMENT}, exits=1)
    (line,) = [line for line in printed.splitlines() if cause in line]
    assert line.startswith(f"{ascii(name)[1:-1]}: ") and "Stored: 1 of" in printed


def test_a_folder_gives_its_visible_files_once(warm, tmp_path):
    for name in ("docs/b/c.md", "docs/a.txt", "docs/.DS_Store", "docs/.git/config"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(DOCUMENT)
    rows = warm({}, "--json", "docs", "docs/a.txt", "gone", exits=1)["files"]
    assert [(row["file"], row["problems"]) for row in rows] == [
        ("docs/a.txt", []),
        ("docs/b/c.md", []),
        ("gone", ["No such file or directory"]),
    ]


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_PROMPTS"])
def test_files_past_a_limit_are_refused_before_any_request(warm, engine, monkeypatch, limit):
    monkeypatch.setattr(prompts, limit, 1)
    assert "b: the files have over" in warm({"a": "1", "b": "2"}, exits=2) and not engine.prefills


@pytest.mark.parametrize("url", ["{}/", "{}/v1", "{}/v1/", " {}/v1/chat/completions", "bare"])
def test_every_spelling_of_the_url_works(warm, engine, url):
    url = engine.url.removeprefix("http://") if url == "bare" else url.format(engine.url)
    warm({"a.txt": DOCUMENT}, "--url", url)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--api-key", "secret"], "401: give the engine's key"),
        (["--api-key", "sec\nret"], "no header can carry"),
        (["--url", "http://user:secret@127.0.0.1"], "--url: write it like"),
        (["--url", "ftp://127.0.0.1"], "--url: write it like"),
        (["--url", "{url}/moved"], "302: it has moved"),
        (["--url", "127.0.0.1:{unused}"], "no answer from http://127.0.0.1"),
        (["--model", "other"], "serves only base, adapter"),
        (["--label", ""], "--label: a label must have"),
        (["--template", "a.json"], "with {document} once"),
    ],
)
def test_what_would_fail_for_every_file_stops_it_at_once(warm, engine, flags, cause):
    flags = [flag.format(url=engine.url, unused=free_port()) for flag in flags]
    printed = warm({"a.json": json.dumps(CHAT)}, *flags, exits=2)
    assert cause in printed and "secret" not in printed and not engine.prefills

"""Models on the hub, fetched by huggingface_hub from a server on this machine."""

import hashlib
import http.server
import json
import shutil
import threading
import time
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import kogc
from kogc.hub.repository import Repository
from kogc.text import Text
from tests.support.gguf_files import write_case, write_gguf
from tests.support.inputs import (
    add_tokenizer,
    chat_ids,
    cli_refusal,
    copy_case,
    edit_json,
    logits,
    read_tensors,
    refusal,
    write,
)
from tests.support.paths import CASES

MODEL, COMMIT = "owner/tiny", "c" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        hub.requests.append((name, revision))
        body, headers = b"", {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        if failure := hub.failures.get(name) or hub.failures.get("all"):
            status, headers = failure
        elif "/tree/" in self.path:
            paths = (str(path.relative_to(hub.served)) for path in hub.served.rglob("*") if path.is_file())
            entries = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths]
            status, headers, body = 200, {}, json.dumps(entries).encode()
        elif (hub.served / (name := unquote(name))).is_file():
            status, body = 200, (hub.served / name).read_bytes()
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        else:
            status = 404
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a folder whose last end token is only in generation_config.json. A mirror's 404 has no headers."""
    add_tokenizer(served := copy_case("llama", tmp_path))
    edit_json(served / "generation_config.json", eos_token_id=[7])
    root = tmp_path / "hub" / "models--owner--tiny"
    hub = SimpleNamespace(served=served, root=root, requests=[], failures={}, is_mirror=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, hub.server, url = hub, server, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root.parent))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        yield hub
        server.shutdown()


def start(name=MODEL):
    """What `kogc run` would go by: the prompt's tokens, and the end tokens."""
    prompt = chat_ids(Text(Repository.named(name)), "hi")
    with kogc.load(name, target="reference") as engine:
        return prompt, engine.eos_tokens


def pick_out(hub, *names):
    for name in names:
        huggingface_hub.hf_hub_download(MODEL, name)
    hub.requests.clear()


def list_and_download(hub, **patterns):
    """As `hf download` does."""
    huggingface_hub.snapshot_download(MODEL, revision=COMMIT, **patterns)
    write(hub.root / "refs" / "main", COMMIT)
    hub.requests.clear()


@pytest.mark.parametrize(("name", "revision", "is_mirror"), [(MODEL, "main", False), (f"{MODEL}@v2", "v2", True)])
def test_a_model_comes_from_one_commit_and_then_needs_no_request(hub, name, revision, is_mirror):
    hub.is_mirror = is_mirror
    assert start(name) == start(str(hub.served))
    assert {asked for file, asked in hub.requests if file == "config.json"} <= {revision, COMMIT}
    assert {asked for file, asked in hub.requests if file != "config.json"} == {COMMIT}
    hub.requests.clear()
    assert start(name) == start(str(hub.served))
    np.testing.assert_array_equal(logits(name), logits(CASES / "llama"))
    assert hub.requests == []


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_whole_model_in_the_cache_starts_with_no_request(hub, is_copied):
    if is_copied:
        shutil.copytree(hub.served, hub.root / "snapshots" / COMMIT)
        write(hub.root / "refs" / "main", COMMIT)
    else:
        list_and_download(hub)
    assert start() == start(str(hub.served))
    assert hub.requests == []


@pytest.mark.parametrize("status", [401, 403, 429, 503])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_only_a_404_means_that_a_file_is_absent(hub, name, status):
    write(hub.served / "chat_template.jinja", "{{ messages[0].content }}!")
    hub.failures[name] = status, {}
    for _ in range(2):  # what the first try left in the cache must not pass for the whole model
        with pytest.raises(kogc.KogcError, match=f"cannot fetch {name}: the hub answers {status}"):
            start()
    hub.failures.clear()
    assert start() == start(str(hub.served))


def test_a_file_that_a_download_left_out_is_fetched_or_missed(hub):
    list_and_download(hub, ignore_patterns="generation*")
    hub.failures["all"] = 503, {}
    assert "cannot fetch generation_config.json" in refusal(MODEL)
    hub.failures.clear()
    assert start() == start(str(hub.served))


def test_files_that_another_program_picked_out_are_completed(hub):
    pick_out(hub, "config.json", "model.safetensors", "tokenizer.json")
    assert start() == start(str(hub.served))
    hub.requests.clear()
    start()
    assert hub.requests == []


@pytest.mark.parametrize("failure", [(503, {}), (401, {"X-Error-Code": "GatedRepo"})])
def test_a_cached_model_with_no_listing_does_not_wait_for_the_hub(hub, failure):
    pick_out(hub, *(path.name for path in hub.served.iterdir()))
    hub.failures["all"] = failure
    assert start() == start(str(hub.served))
    assert len(hub.requests) == 1


def test_weights_and_the_tokenizer_are_each_fetched_when_first_needed(hub):
    logits(MODEL)
    assert not any("token" in name for name, _ in hub.requests)
    assert start() == start(str(hub.served))


def test_a_tokenizer_with_no_model(hub):
    for name in ("config.json", "model.safetensors"):
        (hub.served / name).unlink()
    hub.is_mirror = True
    write(hub.served / "additional_chat_templates" / "tool_use.jinja", "tools")
    for _ in range(3):
        hub.requests.clear()
        assert Text(None, MODEL).template(None).source == "tools"
    assert hub.requests == []


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_adapter_is_refused_before_weights_are_downloaded(hub, is_cached):
    write(hub.served / "adapter_config.json", "{}")
    pick_out(hub, *("config.json", "model.safetensors") * is_cached)
    assert "owner/tiny: this holds an adapter" in refusal(MODEL)
    assert not any("safetensors" in name for name, _ in hub.requests)


def test_only_cached_weights_may_go_without_asking_for_an_adapter(hub, monkeypatch):
    pick_out(hub, "config.json", "generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot fetch adapter_config.json: HF_HUB_OFFLINE is set" in refusal(MODEL)
    shutil.copy(hub.served / "model.safetensors", hub.root / "snapshots" / COMMIT)
    np.testing.assert_array_equal(logits(MODEL), logits(hub.served))


def test_a_config_is_refused_before_weights_are_downloaded(hub):
    edit_json(hub.served / "config.json", hidden_act="relu")
    assert "unknown activation" in refusal(MODEL)
    assert not any("safetensors" in name for name, _ in hub.requests)


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "the model is gated"),
        (404, {"X-Error-Code": "RepoNotFound"}, "no such model on the hub"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no revision `v2`"),
        (403, {"X-Error-Message": "not for you"}, "403 Forbidden (not for you); check that your token"),
        (500, {}, "500 Internal Server Error; try again"),
    ],
)
def test_a_refusal_gives_its_cause(hub, status, headers, cause):
    hub.failures["all"] = status, headers
    assert "owner/tiny@v2: cannot fetch config.json" in (message := cli_refusal("run", f"{MODEL}@v2", "--prompt", "a"))
    assert cause in message


def test_a_hub_that_hangs_up(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_HEAD", lambda self: None)
    assert "cannot fetch config.json: the hub cannot be reached" in refusal(MODEL)


def test_shards_are_fetched_by_their_index(hub):
    index = {"weight_map": dict.fromkeys(read_tensors(hub.served), "part.safetensors")}
    (hub.served / "model.safetensors").rename(hub.served / "part.safetensors")
    edit_json(hub.served / "model.safetensors.index.json", **index)
    hub.failures["part.safetensors"] = 503, {}
    assert "cannot fetch part.safetensors" in refusal(MODEL)
    hub.failures.clear()
    for _ in range(2):
        hub.requests.clear()
        np.testing.assert_array_equal(logits(MODEL), logits(CASES / "llama"))
    assert hub.requests == []


def offer(hub, *names):
    """Only GGUF files, each of which says its name."""
    shutil.rmtree(hub.served)
    for name in names:
        write_gguf(hub.served / name, {"general.name": name})


def chosen(quant):
    return Repository.named(f"{MODEL}:{quant}").gguf().metadata["general.name"]


@pytest.mark.parametrize(("suffix", "revision"), [("", "main"), ("@v2", "v2")])
def test_a_gguf_file_comes_by_its_quantisation_and_then_needs_no_request(hub, tmp_path, suffix, revision):
    offer(hub, "tiny-Q8_0.gguf", "mmproj-BF16.gguf")
    write_case(hub.served / "BF16" / "tiny-BF16.gguf", split_max_tensors=20)
    whole, name = write_case(tmp_path / "whole.gguf"), f"{MODEL}:bf16{suffix}"
    hub.failures["BF16/tiny-BF16-00002-of-00002.gguf"] = 503, {}
    assert "cannot fetch BF16/tiny-BF16-00002-of-00002.gguf" in refusal(name)
    hub.failures.clear()
    assert start(name) == start(str(whole))
    fetched = {(file[-19:], asked) for file, asked in hub.requests if file}
    assert fetched == {("00001-of-00002.gguf", revision), ("00002-of-00002.gguf", COMMIT)}
    hub.requests.clear()
    for each in (name, f"{MODEL}:BF16@{COMMIT}"):
        np.testing.assert_array_equal(logits(each), logits(whole))
    assert hub.requests == []


def test_a_quantisation_never_stands_for_one_that_ends_alike(hub):
    quants = ["IQ4_0", "UD-Q4_0", "Q8_0_Q4_0", "Q4_0_4_4", "Q4_0", "BF16", "F16", "UD-Q4_K_XL", "MXFP4_MOE"]
    offer(hub, *(f"qwen3-0.6b-{quant}.gguf" for quant in quants))
    for quant in quants:  # each with the earlier ones in the cache
        assert chosen(quant) == f"qwen3-0.6b-{quant}.gguf"
    for quant in ("Q4_K_XL", "K_XL", "0", "Q5_0"):
        assert f"no GGUF file is in {quant}; it has: qwen3-0.6b-BF16.gguf, " in refusal(f"{MODEL}:{quant}")


def test_one_of_several_models_in_a_quantisation_must_be_named(hub):
    offer(hub, "base.Q4_0.gguf", "instruct.Q4_0.gguf", "a_q8_0.gguf", "a_q8_0-00001-of-00002.gguf", "plain.gguf")
    assert "one's name after the colon: base.Q4_0.gguf, instruct.Q4_0.gguf" in refusal(f"{MODEL}:Q4_0")
    assert chosen("instruct.Q4_0.gguf") == "instruct.Q4_0.gguf"
    assert (chosen("Q8_0"), chosen("plain")) == ("a_q8_0.gguf", "plain.gguf")
    assert "add its quantisation" in refusal(MODEL)


def test_a_listing_that_fails_gives_its_cause(hub):
    hub.failures["all"] = 404, {"X-Error-Code": "RepoNotFound"}
    assert "cannot list its files: there is no such folder here" in refusal(f"{MODEL}:Q4_0")

"""Text <-> token ids: a checkpoint's tokenizer and chat template."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from kogc import limits
from kogc.errors import KogcError, Location, SourceError, printable
from kogc.files import PACKAGE, read_json, read_text
from kogc.hub import Repository
from kogc.rank_tokenizer import RankTokenizer

_BROKEN = "\ufffd"
_HELD_BACK = 64  # tokens; many in a row may each end inside a character, but what is still broken then stays so
# Put inside a control token's spelling in a user's text, and taken out once the template's own tokens are found.
# It is digits, which a template's filters leave alone.
_GUARD = f"{secrets.randbelow(10**20):020}"


class _JsonTokenizer:
    def __init__(self, path: Path) -> None:
        text = read_text(path, 1 << 30)
        with _tokenizer_faults(path, "cannot be used"):
            self._tokenizer = Tokenizer.from_str(text)
        # A tokenizer saved after training keeps that run's settings, which would cut or pad the prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = [token for _, token in sorted(self._tokenizer.get_added_tokens_decoder().items())]
        self.added_tokens = {str(token.content): bool(token.special) for token in self._added}

    def token_to_id(self, token: str) -> int | None:
        return None if (found := self._tokenizer.token_to_id(token)) is None else int(found)

    def encode(self, text: str, add_special_tokens: bool, guard: str = "") -> list[int]:
        tokenizer = self._unguarding if guard else self._tokenizer
        # Unlike `encode`, this lets other threads run.
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def _unguarding(self) -> Tokenizer:
        """A twin that shares the vocabulary. It finds control tokens first, and then its normalizer removes guards."""
        own, twin = self._tokenizer, Tokenizer(self._tokenizer.model)
        steps = [normalizers.Replace(_GUARD, ""), own.normalizer]
        twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if own.pre_tokenizer is not None:
            twin.pre_tokenizer = own.pre_tokenizer
        added = []
        for token in self._added:
            edges = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
            normalized = token.normalized and not _is_control(token.content, token.special)
            added.append(AddedToken(token.content, normalized=normalized, **edges))
        twin.add_tokens(added)
        return twin


def _is_control(token: str, special: bool) -> bool:
    """Tags such as <think> steer a model too, though tokenizers do not mark them as special."""
    return len(token) > 1 and (special or (token.startswith("<") and token.endswith(">")))


class Text:
    def __init__(self, repository: Repository | None, tokenizer: str | None = None) -> None:
        """`tokenizer` is a tokenizer.json, a tiktoken .model, a folder or a hub id, and replaces the repository's."""
        if tokenizer and os.path.isfile(tokenizer):
            path: Path | None = Path(tokenizer)
            repository = Repository(str(Path(tokenizer).parent), True)
        else:
            repository = Repository.named(tokenizer, "tokenizer") if tokenizer else repository
            path = repository.tokenizer() if repository else None
        if repository is None or path is None:
            lack = "there is no tokenizer.json or tiktoken.model"
            place = f"{repository.name}: {lack}" if repository else "this model has no tokenizer"
            raise KogcError(f"{place}; pass --tokenizer with a tokenizer's file, a folder or a hub id")
        self.path, self._repository = path, repository
        self._settings_path = repository.file("tokenizer_config.json")
        self._settings = read_json(self._settings_path) if self._settings_path else {}
        self._tokenizer: RankTokenizer | _JsonTokenizer = (
            RankTokenizer(path, self._settings, self._special_tokens())
            if path.suffix == ".model"
            else _JsonTokenizer(path)
        )

    def _special_tokens(self) -> dict[str, str]:
        older = None if "eos_token" in self._settings else self._repository.file("special_tokens_map.json")
        found = {**(read_json(older) if older else {}), **self._settings}
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in found.items()}
        return {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def special_spellings(self) -> dict[int, str]:
        """Of the tokens that decode to nothing."""
        special = (token for token, is_special in self._tokenizer.added_tokens.items() if is_special)
        return {found: token for token in special if (found := self.token_id(token)) is not None}

    def eos_tokens(self) -> set[int]:
        token = self._special_tokens().get("eos_token")
        return set() if token is None or (found := self.token_id(token)) is None else {found}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise KogcError("the prompt is not valid UTF-8 text") from None
        with _tokenizer_faults(self.path, "cannot encode the prompt"):
            return self._tokenizer.encode(text, add_special_tokens, _GUARD if _GUARD in text else "")

    def guarded(self, value: Any) -> Any:
        """A JSON value whose texts `encode` will read as plain text, wherever a template puts them."""
        if isinstance(value, str):
            return self._control_starts.sub(rf"\g<0>{_GUARD}", value)
        if isinstance(value, dict):
            return {self.guarded(key): self.guarded(each) for key, each in value.items()}
        return [self.guarded(each) for each in value] if isinstance(value, list) else value

    @functools.cached_property
    def _control_starts(self) -> re.Pattern[str]:
        """The first character of what begins like a control token: a template might supply the rest."""
        controls = (token for token, special in self._tokenizer.added_tokens.items() if _is_control(token, special))
        starts = sorted({token[: max(2, min(4, len(token) - 1))] for token in controls})
        return re.compile("|".join(f"{re.escape(start[0])}(?={re.escape(start[1:])})" for start in starts) or "(?!)")

    def chat(self, prompt: str, template_file: str | None = None) -> tuple[str, str]:
        """The text of one user message and the opening of the answer; and the source of the template that wrote it."""
        if (template := self.template(template_file)) is None:
            raise KogcError(f"{self._repository.name}: there is no chat template; pass --raw, or --chat-template FILE")
        with contextlib.closing(template):
            template.check()
            return template.render([{"role": "user", "content": self.guarded(prompt)}]), template.source

    def template(self, given: str | None) -> ChatTemplate | None:
        """The one in the file `given`, or else the checkpoint's."""
        if path := Path(given) if given else self._repository.file("chat_template.jinja"):
            return ChatTemplate(str(path), read_text(path, limits.TEMPLATE_BYTES), self._special_tokens())
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            template = next(
                (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
            )
        if not isinstance(template, str):
            return None
        return ChatTemplate(f"{self._settings_path} (chat_template)", template, self._special_tokens())

    def decoder(self, context: Sequence[int]) -> Decoder:
        return Decoder(self._decode, context)

    def stream(self, context: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of tokens as they come."""
        decoder = self.decoder(context)
        yield from filter(None, map(decoder.add, tokens))
        if rest := decoder.flush():
            yield rest

    def _decode(self, ids: list[int]) -> str:
        with _tokenizer_faults(self.path, "cannot decode the answer"):
            return self._tokenizer.decode(ids)


class Decoder:
    """Gives each token's text. It is decoded after its predecessors, which decide its leading space."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int]) -> None:
        tails = (list(context[-length:]) for length in range(4, _HELD_BACK))
        self._window = next((tail for tail in tails if not decode(tail).startswith(_BROKEN)), [])
        self._decode, self._shown, self._held = decode, decode(self._window), 0

    def add(self, token: int) -> str:
        """Nothing while a character is still missing bytes."""
        self._window.append(token)
        self._held += 1
        text = self._decode(self._window)
        return "" if text.endswith(_BROKEN) and self._held < _HELD_BACK else self._show(text)

    def flush(self) -> str:
        return self._show(self._decode(self._window)) if self._held else ""

    def _show(self, text: str) -> str:
        if new := text[len(self._shown) :]:
            del self._window[: -self._held]
        elif len(self._window) > _HELD_BACK:  # a long run of tokens that have no text
            del self._window[-self._held :]
        self._shown, self._held = self._decode(self._window), 0
        return new


class TemplateError(SourceError):
    def __init__(self, name: str, line: int, reason: str) -> None:
        super().__init__(Location(name, line), f"this chat template cannot be used: {reason}")
        self.reason = reason


class ChatTemplate:
    """A template and the process that renders it, which lasts from the first use until `close`."""

    def __init__(self, name: str, source: str, tokens: dict[str, str]) -> None:
        self.name, self.source, self._tokens = name, source, tokens
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def check(self) -> None:
        if len({self.render([{"role": "user", "content": content}]) for content in ("one", "another")}) == 1:
            raise TemplateError(self.name, 1, "it leaves the prompt out; the prompt is `messages[0].content`")

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> str:
        """The messages and the opening of the answer. A user's values must be `Text.guarded`."""
        variables = {"tools": None, **(variables or {}), **self._tokens}
        variables |= {"messages": messages, "add_generation_prompt": True}
        request = {
            "source": self.source,
            "variables": variables,
            "longest": 4 * len(json.dumps(variables)) + limits.TEMPLATE_BYTES,
            "seconds": limits.TEMPLATE_SECONDS,
            "memory": limits.TEMPLATE_MEMORY,
        }
        with self._lock:
            reply = self._ask(json.dumps(request).encode() + b"\n")
        if "error" in reply:
            raise TemplateError(self.name, reply["line"], str(reply["error"]).replace(_GUARD, ""))
        return str(reply["text"])

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()
                with contextlib.suppress(BrokenPipeError), process:
                    pass  # leaving closes its pipes, and waits for it

    def _ask(self, request: bytes) -> Any:
        if self._process is None or self._process.poll() is not None:
            self.close()
            # In a session of its own, it does not hear a terminal's Ctrl-C. It ends when its input does.
            command, pipe = [sys.executable, "-P", str(PACKAGE / "chat_template.py")], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        last_words = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        timed_out = f"it runs past the limit of {limits.TEMPLATE_SECONDS} seconds"
        return {"error": timed_out if process.wait() < 0 else last_words, "line": 1}


@contextlib.contextmanager
def _tokenizer_faults(path: Path, cause: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a bare Exception, or a Rust panic, which is not even that
        raise KogcError(f"{path}: this tokenizer {cause}: {printable(str(error)[:300])}") from None

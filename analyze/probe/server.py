"""The two calls that a probe makes to vLLM's OpenAI-compatible server."""

import http.client
import json
import os
import re
import secrets
from dataclasses import dataclass
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import shortened

_KEY = "OPENAI_API_KEY"
_ENDPOINT = re.compile(r"(/v1(/models|/completions|/chat/completions)?)?/*$")


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    tokens: list[int]
    text: str


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        """`url` may lack its scheme, and may end in /v1 or in an endpoint."""
        self.url, self._timeout = _ENDPOINT.sub("", url if "://" in url else f"http://{url}", 1), timeout
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise InputError(f"{url} is not a server's address, such as http://localhost:8000") from None

    def first_model(self) -> str:
        answer = self._call("/v1/models")
        try:
            return str(answer["data"][0]["id"])
        except (KeyError, IndexError, TypeError):
            raise InputError(f"{self.url}/v1/models lists no model: is this vLLM's server?") from None

    def complete(self, model: str, name: str, prompts: list[str] | list[list[int]], tokens: int) -> list[Completion]:
        """Greedy. The prompts of one call arrive together, and a new salt keeps them from all earlier cached blocks."""
        body = {
            "model": model,
            "prompt": prompts,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "cache_salt": secrets.token_hex(16),
            "request_id": name,  # for a proxy that drops the header
        }
        answer = self._call("/v1/completions", body, {"X-Request-Id": name})
        try:
            choices = [answer["choices"][index] for index in range(len(prompts))]
            ids = [[list(map(int, each[key])) for key in ("prompt_token_ids", "token_ids")] for each in choices]
        except (KeyError, IndexError, TypeError, ValueError):
            raise InputError(f"{self.url} did not return token ids: is this vLLM's server?") from None
        return [Completion(own[0], own[1], str(each.get("text") or "")) for own, each in zip(ids, choices, strict=True)]

    def _call(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
        url, data = self.url + path, None if body is None else json.dumps(body).encode()
        request = Request(url, data, {"Content-Type": "application/json"} | (headers or {}))
        if key := os.environ.get(_KEY, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{_KEY} holds a character that an HTTP header cannot")
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code in (401, 403):
                advice = f"it refused the key in {_KEY}" if key else f"set {_KEY} to the server's --api-key"
                raise InputError(f"{url} answered {error.code}: {advice}") from None
            raise InputError(f"{url} answered {error.code}: {_reason(error)}") from None
        except TimeoutError:
            raise InputError(f"{url} did not answer in {self._timeout:g} s: see --timeout") from None
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            raise InputError(f"cannot reach {self.url}: {cause}. Is the server running there?") from None
        except ValueError:
            raise InputError(f"{url} did not answer with JSON: is this vLLM's server?") from None


def _reason(error: HTTPError) -> str:
    with error:
        text = error.read(1 << 16).decode(errors="replace")
    try:
        text = str(json.loads(text)["error"]["message"])
    except (KeyError, TypeError, ValueError):
        text = text.strip() or str(error.reason)
    return shortened(text, 400)

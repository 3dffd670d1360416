"""Sends JSON requests to one server, within a time limit, and never to any other."""

import ipaddress
import json
import os
import threading
import urllib.request
from concurrent.futures import Future, TimeoutError
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from asrun_verify.errors import CannotJudge
from asrun_verify.values.secrets import redact

KEY_VARIABLE = "ASRUN_API_KEY"
_LARGEST_ANSWER = 64 << 20
_NOT_OFFERED = (400, 404, 405, 415, 422, 501)


class NotOffered(CannotJudge):
    """The server lacks a route, or does not take this request."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Follow no redirect, since the key would go along."""


class Connection:
    """Talks to the server at one URL. Whatever goes wrong raises `CannotJudge`, with the cause."""

    def __init__(self, url: str, seconds: float, key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable:
            raise CannotJudge("--url must be a server's address, such as http://localhost:8080")
        if "@" in parts.netloc or parts.query:
            raise CannotJudge(f"--url takes no password and no query; put the key in {KEY_VARIABLE}")
        path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.url, self._seconds = f"{parts.scheme}://{parts.netloc}{path}", seconds
        self._key = (os.environ.get(KEY_VARIABLE, "") if key is None else key).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CannotJudge(f"{KEY_VARIABLE} has a character that cannot be sent")
        proxies = urllib.request.ProxyHandler({} if _is_local(str(parts.hostname)) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Send a GET, or a POST if there is a body, and return the parsed answer."""
        answer: Future[Any] = Future()

        def work() -> None:
            try:
                answer.set_result(self._send(route, body))
            except Exception as error:
                answer.set_exception(error)

        # A socket's own time limit never ends an answer that trickles in.
        threading.Thread(target=work, daemon=True).start()
        try:
            return answer.result(self._seconds)
        except TimeoutError:
            waited = f"within {self._seconds:g} s; raise --timeout if it is only slow"
            raise CannotJudge(f"{self.url} did not answer {route} {waited}") from None

    def offers(self, route: str) -> Any:
        """Return the answer to a GET, or None if the server has no such route."""
        with suppress(NotOffered):
            return self.ask(route)

    def _send(self, route: str, body: dict[str, Any] | None) -> Any:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + route, data, headers)
            with self._opener.open(request, timeout=self._seconds + 1) as response:
                content = response.read(_LARGEST_ANSWER)
        except HTTPError as error:
            raise self._refusal(route, error) from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "reason", error)
            cause = getattr(cause, "strerror", None) or self._quoted(str(cause))
            raise CannotJudge(f"{self.url} cannot be reached: {cause}") from None
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise NotOffered(f"{self.url} answered {route} with something other than JSON") from None

    def _refusal(self, route: str, error: HTTPError) -> CannotJudge:
        said = f"{self.url} refused {route} with status {error.code}"
        if error.code in (401, 403):
            advice = f"it did not accept {KEY_VARIABLE}" if self._key else f"put its key in {KEY_VARIABLE}"
            return CannotJudge(f"{said}; {advice}")
        if error.code < 400:
            return CannotJudge(f"{said}, a redirect, which is not followed; give the final address")
        text = ""
        with suppress(OSError, HTTPException):
            text = self._quoted(error.read(4096).decode(errors="replace"))
        return (NotOffered if error.code in _NOT_OFFERED else CannotJudge)(f"{said}: {text}".rstrip(": "))

    def _quoted(self, text: str) -> str:
        """Make a server's words fit for a report. It may have repeated the key."""
        return " ".join(redact(text.replace(self._key, "***") if self._key else text).split())[:200]


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"

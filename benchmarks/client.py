"""A client for a server that runs a stand-in. It checks that every reply counts, on Strata or on llama-server."""

import base64
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click
import requests

from benchmarks.standin import FIRST, Sizes

CONNECT_SECONDS = 5
POLL_SECONDS = 0.25
WARM_UP_START, WARM_UP_TOKENS = 2000, 256
GREEDY: Mapping[str, Any] = {"temperature": 0}
COMPLETIONS = "/v1/completions"

ring_option = click.option(
    "--ring", type=click.IntRange(16), default=Sizes.ring, help="As given to benchmarks.standin."
)


@dataclass(frozen=True)
class Ring:
    """The ids that a stand-in counts through."""

    size: int

    def ids(self, start: int, count: int) -> list[int]:
        """Returns `count` consecutive ids, which wrap around at the ring's end."""
        return [FIRST + (token - FIRST) % self.size for token in range(start, start + count)]

    def scale(self, start: int) -> int:
        """Maps an id of the full-size ring to this one, so that prompts start closer together but stay distinct."""
        return FIRST + (start - FIRST) * min(self.size, Sizes.ring) // Sizes.ring


@dataclass(frozen=True)
class Timing:
    """What the server reports about one request."""

    first_id: int
    prompt_tokens_read: int  # those that did not come from the prefix cache
    new_tokens: int
    prefill_per_second: float
    decode_per_second: float
    drafts_offered: int
    drafts_accepted: int


def wait_until_ready(url: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            response = requests.get(f"{url}/health", timeout=CONNECT_SECONDS)
            if response.status_code == 200:
                return
            state = f"HTTP {response.status_code}"
            if response.status_code != 503:  # which both servers answer while they load
                raise click.ClickException(f"{url}/health answers with {state}. Give the server's address, no path.")
        except (requests.ConnectionError, requests.Timeout):
            state = "no answer"
        if time.monotonic() >= deadline:
            raise click.ClickException(f"{url} is not ready after {seconds:g} s ({state}). Start it, or raise --wait.")
        time.sleep(POLL_SECONDS)


def complete(
    url: str,
    prompt: list[int],
    expected: list[int],
    timeout: float,
    cache_prompt: bool = False,
    sampling: Mapping[str, Any] = GREEDY,
    route: str = COMPLETIONS,
) -> Timing:
    """Sends the prompt, and raises unless the reply is `expected`."""
    request = {"prompt": prompt, "max_tokens": len(expected), "cache_prompt": cache_prompt, **sampling}
    response = requests.post(url + route, json=request, timeout=(CONNECT_SECONDS, timeout))
    return _read_reply(response, prompt[0], expected)


def show_image(url: str, png: bytes, timeout: float) -> Timing:
    """Sends a chat of one image, and raises unless the reply of one token counts on from the template's last."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}
    request = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1, "cache_prompt": False, **GREEDY}
    response = requests.post(f"{url}/v1/chat/completions", json=request, timeout=(CONNECT_SECONDS, timeout))
    return _read_reply(response, FIRST, [FIRST + 1])


def _read_reply(response: requests.Response, first_id: int, expected: list[int]) -> Timing:
    check_status(response)
    try:
        reply = response.json()
        words = _text_of(reply).split()
        timings = reply["timings"]
        timing = Timing(
            first_id=first_id,
            prompt_tokens_read=int(timings["prompt_n"]),
            new_tokens=len(words),
            prefill_per_second=float(timings["prompt_per_second"]),
            decode_per_second=float(timings["predicted_per_second"] or 0),  # a reply of one token has no speed
            drafts_offered=timings.get("draft_n", 0),
            drafts_accepted=timings.get("draft_n_accepted", 0),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise click.ClickException(f"The reply lacks its text or its timings: {response.text[:500]}") from error
    check_counting(words, expected)
    return timing


def _text_of(reply: dict[str, Any]) -> Any:
    """Returns the text of a reply from llama-server's own route, a chat or a completion."""
    if "content" in reply:
        return reply["content"]
    choice = reply["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def count_on(
    url: str, ring: Ring, start: int, prompt_tokens: int, new_tokens: int, timeout: float, **settings: Any
) -> Timing:
    """Sends consecutive ids from `start`, and raises unless the reply goes on counting."""
    ids = ring.ids(start, prompt_tokens + new_tokens)
    return complete(url, ids[:prompt_tokens], ids[prompt_tokens:], timeout, **settings)


def check_status(response: requests.Response) -> None:
    if response.status_code != 200:
        raise click.ClickException(f"The server refuses a request (HTTP {response.status_code}): {response.text[:500]}")


def check_counting(words: list[str], expected: list[int]) -> None:
    """Raises unless the words are the expected ids. A stand-in spells each token as a space and its id."""
    for position, (word, token) in enumerate(zip(words, expected, strict=False)):
        if word != str(token):
            raise click.ClickException(
                f"WRONG OUTPUT: token {position} of the reply is {word[:40]!r}, not {token}. "
                "The engine is at fault, unless the model is no stand-in or has another --ring."
            )
    if len(words) != len(expected):
        raise click.ClickException(
            f"WRONG OUTPUT: the reply has {len(words)} tokens, not {len(expected)}. Is the server's context too short?"
        )

"""`strata run`."""

import sys
from typing import Any

import click

from strata.cli.inputs import saved_text, typed_text
from strata.cli.options import engine_options
from strata.errors import StrataError

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")


@click.command()
@click.argument("model")
@click.option("-p", "--prompt", callback=typed_text, help="Answer this, and exit.")
@click.option("--system", callback=typed_text, help="The system message.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="The longest reply.")
@click.option("--temperature", type=float, help="1 by default; 0 always takes the likeliest token.")
@click.option("--top-k", type=int, help="Choose among this many tokens.")
@click.option("--top-p", type=float, help="Choose among the tokens that hold this share of the probability.")
@click.option("--min-p", type=float, help="Drop tokens below this share of the best one's probability.")
@click.option("--seed", type=int, help="Makes the sampling repeatable.")
@engine_options
def run(model: str, prompt: str | None, system: str | None, max_tokens: int | None, **options: Any) -> None:
    """Answer one prompt, or chat in the terminal.

    The prompt comes from -p, or else from a pipe. With neither, a chat begins.
    """
    from strata.cli.chat import Conversation, chat
    from strata.decode.sampling import Sampling
    from strata.engine import Engine

    sampling = {name: value for name in SAMPLING if (value := options.pop(name)) is not None}
    Sampling(**sampling)  # refuses a bad value before the model loads
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = saved_text(sys.stdin.buffer.read(), "stdin").rstrip("\n") if sys.stdin else ""
    if prompt is not None and not prompt.strip():
        raise StrataError("The prompt is empty.\nGive it with -p or through a pipe, or run in a terminal for a chat.")

    with Engine(model, **options) as engine:
        conversation = Conversation(engine, system, max_tokens=max_tokens, **sampling)
        if prompt is None:
            chat(conversation)
        else:
            conversation.answer(prompt)

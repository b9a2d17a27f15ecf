"""In the child: refuses a text that is far too long without tokenizing all of it, which would take many seconds."""

from itertools import accumulate

from strata.engine import too_long
from strata.text.chat import Chat
from strata.text.reply import END_THINK
from strata.text.tokenizer import Tokenizer

CHARACTERS_PER_TOKEN = 4  # in usual text
TOKENS_AROUND_TURN = 2  # at least
MARGIN = 2  # contexts. Within that, the refusal has the exact count
SLICE = 2**16  # characters


def refuse_far_too_long(prompt: Chat | str, tokenizer: Tokenizer, context: int) -> None:
    # Templates may drop past reasoning, so it does not count.
    texts = [prompt] if isinstance(prompt, str) else [turn.text.rpartition(END_THINK)[2] for turn in prompt.turns]
    most, framing = MARGIN * context, TOKENS_AROUND_TURN * len(texts)
    if framing + sum(map(len, texts)) / CHARACTERS_PER_TOKEN > most:
        slices = (text[start : start + SLICE] for text in texts for start in range(0, len(text), SLICE))
        if any(tokens > most for tokens in accumulate(map(len, map(tokenizer.encode, slices)), initial=framing)):
            raise too_long(f"over {most:,}", context)

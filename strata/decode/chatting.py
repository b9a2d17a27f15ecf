"""All that the engine needs to answer a chat: the prompt, what the reply may say, and a parser for it."""

import math
from dataclasses import dataclass
from typing import Any

from strata.decode.constraint import Constraint, Thinking
from strata.errors import StrataError
from strata.text.calls.format import OPEN, CallFormat
from strata.text.chat import Chat, ToolUse
from strata.text.grammar import ANY_CHARACTER, Choice, Difference, Literal, Repeat, Sequence, TextUntil
from strata.text.prompter import Prompter
from strata.text.reply import END_THINK, THINK, ReplyParser
from strata.text.schema import json_schema
from strata.text.tokenizer import Tokenizer

ANY_TEXT = Repeat(ANY_CHARACTER)
TEXT_WITHOUT_CALLS = Difference(ANY_TEXT, Sequence(TextUntil(OPEN), ANY_TEXT))


@dataclass(frozen=True)
class Prepared:
    ids: list[int]
    parser: ReplyParser
    constraint: Constraint | None = None
    thinking: Thinking | None = None
    banned: int | None = None

    def settings(self, **others: Any) -> dict[str, Any]:
        """The keywords of `Engine.submit`."""
        bias = others.get("logit_bias", {}) | ({} if self.banned is None else {self.banned: -math.inf})
        return others | {"constraint": self.constraint, "thinking": self.thinking, "logit_bias": bias}


def prepare(chat: Chat, prompter: Prompter, tokenizer: Tokenizer) -> Prepared:
    use = chat.tool_use
    _check(use)
    only = None if use.only is None else set(use.only)
    tools = [tool for tool in use.tools if only is None or tool.name in only]
    calls = prompter.call_format(tools, use.parallel, tokenizer) if use.tools else None
    banned = None
    if calls and (use.mode == "none" or not tools):
        banned, calls = calls.trigger, None
    constraint = _constraint(chat, calls)
    if chat.prefill and (chat.schema is not None or use.mode == "required"):
        raise StrataError("A reply that has been begun cannot follow a schema or be a call.\nEnd with the user's turn.")

    ids = prompter.encode(chat)
    thinking, reasons, is_open = None, prompter.may_reason(chat, ids), prompter.ends_in_reasoning(ids)
    if reasons:
        start, end = tokenizer.special_ids[THINK], tokenizer.special_ids[END_THINK]
        thinking = Thinking(start, end, is_open, prompter.budget(chat.reasoning))
    parser = ReplyParser(tokenizer, calls, reasons=reasons, is_open=is_open, is_free=constraint is None)
    return Prepared(ids, parser, constraint, thinking, banned)


def _check(use: ToolUse) -> None:
    names = {tool.name for tool in use.tools}
    for name in set(use.only or ()) - names:
        raise StrataError(f"tool_choice names {name!r:.80}, which is not among the tools.\nAdd it, or name another.")
    if use.mode == "required" and (not names or use.only == []):
        raise StrataError("tool_choice asks for a call, but there is no tool.\nGive tools, or leave tool_choice out.")


def _constraint(chat: Chat, calls: CallFormat | None) -> Constraint | None:
    """Calls are left free unless the request asks for something that the model might not keep to."""
    use = chat.tool_use
    answer = None if chat.schema is None else json_schema(chat.schema)
    if not calls:
        return Constraint(answer) if answer else None
    is_strict = any(tool.strict for tool in calls.tools.values())
    if not (answer or is_strict or use.mode == "required" or use.only is not None or not use.parallel):
        return None
    grammar = calls.grammar(is_forced=use.mode == "required")
    at_once = Sequence(Literal(OPEN), grammar) if calls.trigger is None else grammar
    if use.mode == "required":
        return Constraint(at_once)
    if answer:
        return Constraint(Choice(answer, at_once))
    if calls.trigger is None:
        return Constraint(Choice(TEXT_WITHOUT_CALLS, Sequence(TextUntil(OPEN), grammar)))
    return Constraint(grammar, calls.trigger)

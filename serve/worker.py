"""In the child: turns the server's requests into the engine's jobs, and answers its questions."""

import threading
from functools import partial
from queue import SimpleQueue

from serve.channel import Channel
from serve.errors import too_deep
from serve.length import refuse_far_too_long
from serve.messages import (
    Cancel,
    Describe,
    Description,
    Detokenize,
    Generate,
    Question,
    Tokenize,
    Tokens,
    decode_for_child,
)
from serve.relay import Relay, failure, refusal
from strata.decode.chatting import Prepared, prepare
from strata.engine import Engine
from strata.errors import StrataError
from strata.text.chat import Chat
from strata.text.prompter import Prompter
from strata.text.reply import ReplyParser
from strata.text.tokenizer import repair

PREPARERS = 4


class Worker:
    """A prompt or a schema can take seconds to prepare, so other threads do that, and this one is free to cancel."""

    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel, self._tokenizer = engine, channel, engine.tokenizer
        self._prompter = Prompter(engine.template, engine.tokenizer)
        self._waiting: SimpleQueue[tuple[Relay, Generate | Question]] = SimpleQueue()

    def run(self) -> None:
        for _ in range(PREPARERS):
            threading.Thread(target=self._prepare_requests, name="strata-prepare", daemon=True).start()
        relays: dict[int, Relay] = {}
        for request_id, body in self._channel.frames():
            relays = {key: relay for key, relay in relays.items() if not relay.is_over}
            relay = Relay(request_id, partial(self._channel.send, request_id))
            try:
                message = decode_for_child(body)
            except Exception as error:
                relay.end(failure(error))
                continue
            if not isinstance(message, Cancel):
                relays[request_id] = relay
                self._waiting.put((relay, message))
            elif request_id in relays:
                relays[request_id].cancel()

    def _prepare_requests(self) -> None:
        while True:
            self._serve(*self._waiting.get())

    def _serve(self, relay: Relay, request: Generate | Question) -> None:
        if relay.is_over:
            return
        try:
            if isinstance(request, Generate):
                self._submit(request, relay)
            else:
                relay.end(self._answer(request))
        except StrataError as error:
            relay.end(refusal(error))
        except RecursionError:
            relay.end(refusal(too_deep()))
        except Exception as error:
            relay.end(failure(error))

    def _submit(self, request: Generate, relay: Relay) -> None:
        prompt = request.prompt
        if not isinstance(prompt, list):
            refuse_far_too_long(prompt, self._tokenizer, self._engine.max_context)
        if isinstance(prompt, Chat):
            prepared = prepare(prompt, self._prompter, self._tokenizer)
        else:
            ids = self._tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
            prepared = Prepared(ids, ReplyParser(self._tokenizer))
        settings = prepared.settings(
            max_tokens=request.max_tokens,
            stop=request.stop,
            ignore_eos=request.ignore_eos,
            cache_prompt=request.cache_prompt,
            logprobs=request.logprobs,
            logit_bias=request.logit_bias,
            **request.sampling,
        )
        relay.expect(request, prepared, self._tokenizer)
        relay.accept(self._engine.submit(prepared.ids, relay, **settings))

    def _answer(self, question: Question) -> Tokens | Description:
        tokenizer = self._tokenizer
        match question:
            case Tokenize():
                ids = self._tokenize(question)
                return Tokens(ids, [*map(tokenizer.token_bytes, ids)] if question.with_pieces else [])
            case Detokenize():
                return Tokens(question.ids, [*map(tokenizer.token_bytes, question.ids)])
            case Describe():
                bos, eos = (tokenizer.decode([] if t is None else [t]) for t in (tokenizer.bos_id, tokenizer.eos_id))
                return Description(
                    path=repair(str(self._engine.path)),
                    max_context=self._engine.max_context,
                    slots=self._engine.deployment.plan.limits.slots,
                    template=self._engine.template.source,
                    bos=bos,
                    eos=eos,
                )

    def _tokenize(self, question: Tokenize) -> list[int]:
        if isinstance(question.text, Chat):
            return self._prompter.encode(question.text)
        ids = self._tokenizer.encode(self._tokenizer.normalise(question.text), question.control)
        return self._tokenizer.with_bos(ids) if question.add_bos else ids

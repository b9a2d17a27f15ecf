"""Renders chat templates in a child process, whose time and memory the kernel limits.

Jinja's sandbox keeps a template away from Python, but not from `10 ** 10 ** 10`, which no thread can stop.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from io import BytesIO
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Self

from strata.errors import StrataError
from strata.text import jinja
from strata.text.jinja import BrokenTemplate, TemplateFailure

MIB = 2**20
LONGEST_CAUSE = 1000
# An answer is one of these letters and some text. It is no pickle, so that the child can make its parent do nothing.
PROMPT, FAILED, BROKEN = "PFB"


class Allowance(NamedTuple):
    seconds: float  # of CPU time, so a busy machine changes nothing
    memory: int
    characters: int

    @classmethod
    def of(cls, request: bytes) -> Self:
        """It grows with the conversation."""
        size = len(request)
        return cls(seconds=1 + 2 * size / MIB, memory=512 * MIB + 64 * size, characters=MIB + 8 * size)


class Sandbox:
    """The child starts with the first chat, and again after a template has used up its time. Threads take turns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None
        atexit.register(self._stop)

    def render(self, source: str, context: dict[str, Any]) -> str:
        request = _pickled((source, context))
        with self._lock:
            try:
                answer = self._running_child().ask(request)
            except BaseException:  # even after Ctrl-C, or the next chat would get this one's prompt
                self._stop()
                raise
        if answer[0] != PROMPT:
            raise (BrokenTemplate if answer[0] == BROKEN else TemplateFailure)(answer[1:])
        return answer[1:]

    def _running_child(self) -> "_Child":
        if self._child is None or self._child.process.poll() is not None:
            self._stop()
            self._child = _Child()
        return self._child

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


class _Child:
    def __init__(self) -> None:
        # With -P it finds the modules that its parent finds, and none in a downloaded folder that it is started in.
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            self._pipe, theirs = Pipe()
            with theirs:
                self.process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, start_new_session=True
                )
        except OSError as error:
            raise StrataError(
                f"Cannot start the process that runs chat templates: {error.strerror}.\n"
                "Check the limits on processes and open files."
            ) from error

    def ask(self, request: bytes) -> str:
        try:
            self._pipe.send_bytes(request)
            return self._pipe.recv_bytes().decode(errors="surrogatepass")
        except (EOFError, OSError):
            if (status := self.process.wait()) == -signal.SIGPROF:
                raise BrokenTemplate(f"runs for more than {Allowance.of(request).seconds:.1f} s.") from None
            raise BrokenTemplate(f"ends the process that runs it, with the status {status}.") from None

    def close(self) -> None:
        self._pipe.close()
        self.process.kill()
        self.process.wait()


def _pickled(value: object) -> bytes:
    pickler = pickle.Pickler(stream := BytesIO())
    pickler.fast = True  # a text that is repeated takes its size again, and so counts for the allowance
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise StrataError(
            f"The conversation is not plain data: {error!s:.200}.\nUse only strings, numbers, lists and dictionaries."
        ) from error
    return stream.getvalue()


def _answer(request: bytes) -> str:
    allowance, before = Allowance.of(request), resource.getrlimit(resource.RLIMIT_AS)
    memory = min(limit for limit in (allowance.memory, *before) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (memory, before[1]))
    signal.setitimer(signal.ITIMER_PROF, allowance.seconds)
    try:
        prompt = jinja.render(*pickle.loads(request))
        if len(prompt) > allowance.characters:
            return f"{BROKEN}writes more than {allowance.characters:,} characters."
        return PROMPT + prompt
    except TemplateFailure as error:
        return (BROKEN if isinstance(error, BrokenTemplate) else FAILED) + str(error)[:LONGEST_CAUSE]
    except MemoryError:
        return f"{BROKEN}needs more than {memory // MIB:,} MiB of memory."
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _serve() -> None:
    """Until the parent has gone."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever it is computing
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with Connection(sys.stdin.fileno()) as pipe, suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()).encode(errors="surrogatepass"))


SANDBOX = Sandbox()  # for all templates, since it keeps nothing of a chat

if __name__ == "__main__":
    _serve()

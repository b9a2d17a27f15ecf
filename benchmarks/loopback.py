"""A server on a free loopback port, for as long as a benchmark needs it."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil
import requests

from benchmarks.method import CONNECT_SECONDS, POLL_SECONDS
from strata.options import variable_name


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    log: Path

    @property
    def engine(self) -> psutil.Process:
        return self.process.children()[0]

    def status(self) -> dict[str, Any]:
        return requests.get(f"{self.url}/status", timeout=CONNECT_SECONDS).json()

    def wait_for(self, what: str, condition: Callable[[dict[str, Any]], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition(status := self.status()):
            if time.monotonic() > deadline:
                state = {key: status[key] for key in ("status", "queue", "restarts", "last_failure")}
                raise click.ClickException(f"HANG: waited {seconds:g} s for {what}. The server says {state}.")
            time.sleep(POLL_SECONDS)


@contextmanager
def serving(model: str, options: Mapping[str, Any]) -> Iterator[Server]:
    environment = os.environ | {variable_name(name): str(value) for name, value in options.items()}
    command = [sys.executable, "-m", "strata", "serve", model, "--port", "0", "--drain-s", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file, env=environment) as process:
        log = Path(file.name)
        try:
            while not (ready := re.search(r"is ready at (\S+)", log.read_text())):
                if process.poll() is not None:
                    raise click.ClickException(f"The server did not start:\n{log.read_text()}")
                time.sleep(POLL_SECONDS)
            yield Server(ready[1], psutil.Process(process.pid), log)
        finally:
            process.terminate()

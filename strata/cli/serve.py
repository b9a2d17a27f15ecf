"""`strata serve`."""

from dataclasses import fields
from typing import Any

import click

from serve.settings import Settings
from strata.cli.inputs import typed_text
from strata.cli.options import engine_options, number


@click.command()
@click.argument("model")
@click.option("--host", default=Settings.host, show_default=True, help="The address to listen on; 0.0.0.0 is all.")
@number("--port", type=click.IntRange(0, 65535), default=Settings.port, help="0 takes any free one.")
@click.option(
    "--api-key", envvar="STRATA_API_KEY", callback=typed_text, metavar="KEY", help="Requests must carry this key."
)
@click.option("--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="Answer to this name too.")
@click.option("--cors-origin", "cors_origins", multiple=True, metavar="ORIGIN", help="Let this site's pages call it.")
@number("--max-body-mib", type=click.IntRange(1, 1024), default=Settings.max_body_mib, help="The largest request.")
@number("--max-queue", type=click.IntRange(1), default=Settings.max_queue, help="Most requests, running or waiting.")
@number("--drain-s", type=click.IntRange(0, 10**6), default=Settings.drain_s, help="For requests to end after SIGTERM.")
@engine_options
def serve(model: str, **options: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    from serve.errors import EngineCrash
    from serve.server import run_server

    settings = {setting.name: options.pop(setting.name) for setting in fields(Settings)}
    try:
        run_server(model, options, **settings)
    except EngineCrash as error:
        raise click.ClickException(str(error)) from None

"""`serve`, `batch` and `doctor`."""

import sys
from pathlib import Path
from typing import Any

import click

from engine import collector
from twinpool.commands.command_line import FOR_PORTS, SettingsCommand, settings_from


@click.command(cls=SettingsCommand)
@click.argument("model_argument", metavar="[MODEL]", required=False)
def serve(model_argument: str | None, **options: Any) -> None:
    """Serve MODEL, a hub name or a folder, behind an OpenAI-compatible API."""
    settings = settings_from(options, model_argument)
    with collector.paused():
        if settings.has_keeper:
            from twinpool.processes.keeper import run
        else:
            from twinpool.server import run
        collector.freeze()

    run(settings)


@click.command(cls=SettingsCommand, without=FOR_PORTS)
@click.argument("source", metavar="IN.jsonl", type=Path)
@click.argument("target", metavar="OUT.jsonl", type=Path)
def batch(source: Path, target: Path, **options: Any) -> None:
    """Answer a file of requests in OpenAI's batch format.

    After a kill, run the same command again: it goes on from what OUT has.
    """
    settings = settings_from(options)
    from twinpool.frontends.batch.run import run

    run(source, target, settings)


@click.command()
def doctor() -> None:
    """Check versions, devices, kernels and KV transfer on this machine."""
    from twinpool.commands.doctor import run

    if not run():
        sys.exit(1)

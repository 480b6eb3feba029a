"""The `twinpool` command."""

import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from engine.errors import SetupError
from twinpool import __version__, logs
from twinpool.settings import ABOUT, LISTS, Settings, flag
from twinpool.settings_reference import metavar, value_types, when_unset
from twinpool.settings_sources import Given, load_settings

_FOR_PORTS = ("host", "port", "grpc_port", "api_key", "client_timeout_s")


def _setting_options(without: Collection[str] = ()) -> list[click.Parameter]:
    """Each spelling is an option of its own, so that two which disagree can be named."""
    options: list[click.Parameter] = [
        click.Option(
            ["--config"], type=Path, metavar="FILE", help="A YAML file whose keys are these flags. Flags win."
        )
    ]
    for name, about in ABOUT.items():
        if name in without:
            continue
        also = f" Also {', '.join(map(flag, about.also))}." if about.also else ""
        text = f"{about.text}{also}  [unset: {when_unset(name)}]"
        if value_types(name) == (bool,):
            options.append(click.Option([f"{flag(name)}/{flag('no_' + name)}"], default=None, help=text))
        else:
            options.append(
                click.Option([flag(name)], metavar=metavar(name), multiple=name in LISTS, help=text)
            )
        options += [click.Option([flag(spelling)], hidden=True) for spelling in about.also]
    return options


def _settings(model: str | None, config: Path | None, options: dict[str, Any]) -> Settings:
    flags = [
        Given(key, ",".join(value) if key in LISTS else str(value), flag(key))
        for key, value in options.items()
        if value not in (None, ())
    ]
    settings = load_settings([*flags, *([] if model is None else [Given("model", model, "MODEL")])], config)
    logs.configure(settings.log_format)
    return settings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="twinpool")
def twinpool() -> None:
    """An LLM server with a prefill pool and a decode pool."""


@twinpool.command(params=_setting_options())
@click.argument("model_argument", metavar="[MODEL]", required=False)
def serve(model_argument: str | None, config: Path | None, **options: Any) -> None:
    """Serve MODEL, a hub name or a folder, behind an OpenAI-compatible API."""
    settings = _settings(model_argument, config, options)
    from twinpool.server import run  # Mistakes in the settings are reported before the slow imports.

    run(settings)


@twinpool.command(params=_setting_options(without=_FOR_PORTS))
@click.argument("source", metavar="IN.jsonl", type=Path)
@click.argument("target", metavar="OUT.jsonl", type=Path)
def batch(source: Path, target: Path, config: Path | None, **options: Any) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to go on after a kill."""
    settings = _settings(None, config, options)
    from twinpool.batch.run import run

    run(source, target, settings)


@twinpool.command()
def doctor() -> None:
    """Check versions, devices, kernels and KV transfer on this machine."""
    from twinpool.doctor import run

    if not run():
        sys.exit(1)


def main() -> None:
    logs.configure()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It warns of each failed reverse lookup.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        twinpool.main(prog_name="twinpool", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        click.echo(f"twinpool: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except SetupError as error:
        sys.exit(f"twinpool: {error}")
    except click.Abort:
        sys.exit(128 + signal.SIGINT)

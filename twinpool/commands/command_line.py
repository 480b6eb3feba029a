"""Takes the settings out of a command line, which may have been written for vLLM, SGLang or TGI."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from twinpool.observability import logs
from twinpool.settings.declaration import ABOUT, LISTS, SWITCHES, Settings, flag
from twinpool.settings.other_servers import OTHER_FLAGS
from twinpool.settings.reference import metavar, when_unset
from twinpool.settings.sources import NAME_OF, Given, is_switch, load_settings, spelling_of

FOR_PORTS = (
    "host",
    "port",
    "grpc_port",
    "front_ends",
    "controller_address",
    "cluster_key",
    "api_key",
    "admin_key",
    "client_timeout_s",
    "allowed_origins",
    "root_path",
    "ssl_certfile",
    "ssl_keyfile",
)

_FLAG = re.compile(r"--?[A-Za-z]")  # Unlike a negative number.


class SettingsCommand(click.Command):
    """A command that also takes settings, and gets them in its option `setting_flags`.

    click parses only the command's own options and arguments. It would stop at the first flag that it does
    not know, and it knows no flag with several words.
    """

    def __init__(
        self,
        *arguments: Any,
        shown: Collection[str] = tuple(ABOUT),
        without: Collection[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        text = "A YAML file whose keys are the flags of `twinpool serve`. Flags win."
        self.params.append(click.Option(["--config"], type=Path, metavar="FILE", help=text))
        self._own_options = {
            name: option for option in self.params if isinstance(option, click.Option) for name in option.opts
        }
        self._argument_names = [each.name for each in self.params if isinstance(each, click.Argument)]
        self._without = without
        for name in ABOUT:
            if name not in without:
                self.params += _options_for_help(name, hidden=name not in shown)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(name in args for name in ctx.help_option_names):
            return super().parse_args(ctx, ctx.help_option_names[:1])
        for_click, setting_flags = self._split(args)
        rest = super().parse_args(ctx, for_click)
        ctx.params["setting_flags"] = setting_flags
        return rest

    def _split(self, args: list[str]) -> tuple[list[str], list[Given]]:
        """The words that are click's, and the settings."""
        for_click: list[str] = []
        settings: dict[str, Given] = {}
        missing_arguments = len(self._argument_names)
        if self._argument_names == ["model_argument"] and any(map(_names_the_model, args)):
            missing_arguments = 0
        words = list(args)
        while words and words[0] != "--":
            word = words.pop(0)
            name, equals, attached = word.partition("=")
            if not _FLAG.match(word):
                for_click.append(word)
                missing_arguments -= 1
            elif own := self._own_options.get(name):
                for_click.append(word)
                if words and not (own.is_flag or equals):
                    for_click.append(words.pop(0))
            else:
                self._refuse_if_not_a_setting(name)
                values = [attached] if equals else _take_values(name, words, greedy=missing_arguments <= 0)
                _add(settings, name, values)
        return for_click + words, list(settings.values())

    def _refuse_if_not_a_setting(self, name: str) -> None:
        """A setting that this command lacks, or a misspelling of one of its own options."""
        spelling = spelling_of(name)
        if NAME_OF.get(spelling) in self._without:
            raise click.NoSuchOption(name)
        near = difflib.get_close_matches(name, self._own_options, cutoff=0.8)
        if near and not _is_known(spelling):
            raise click.NoSuchOption(name, possibilities=near)


def settings_from(options: dict[str, Any], model: str | None = None) -> Settings:
    """Takes the settings out of the options of a `SettingsCommand`."""
    flags = options.pop("setting_flags")
    if model is not None:
        flags.append(Given("model", model, "MODEL"))

    settings = load_settings(flags, options.pop("config"))
    logs.configure(settings.log_format)
    logs.log.setLevel(settings.log_level.upper())
    return settings


def _take_values(name: str, words: list[str], greedy: bool) -> list[str]:
    """Removes a flag's values from the words after it. Unless `greedy`, a second word may be MODEL."""
    spelling = spelling_of(name)
    if is_switch(spelling):
        return [words.pop(0)] if words and words[0].lower() in ("true", "false") else ["true"]
    setting = NAME_OF.get(spelling)
    if setting and not words:
        raise click.BadOptionUsage(name, f"Option {name!r} requires an argument.")
    values = [words.pop(0)] if setting or (words and not _FLAG.match(words[0])) else []
    if greedy and (setting in LISTS or not setting):
        while words and words[0] != "--" and not _FLAG.match(words[0]):
            values.append(words.pop(0))
    return values


def _add(settings: dict[str, Given], name: str, values: list[str]) -> None:
    """A flag that is repeated adds to a list, and otherwise has its last value."""
    spelling = spelling_of(name)
    if NAME_OF.get(spelling) in LISTS and spelling in settings:
        values = [str(settings[spelling].value), *values]
    slot = spelling.removeprefix("no_") if is_switch(spelling) else spelling
    settings[slot] = Given(name, ",".join(values), name)


def _names_the_model(word: str) -> bool:
    return bool(_FLAG.match(word)) and NAME_OF.get(spelling_of(word.partition("=")[0])) == "model"


def _is_known(spelling: str) -> bool:
    return spelling in NAME_OF or spelling in OTHER_FLAGS or is_switch(spelling)


def _options_for_help(name: str, hidden: bool) -> list[click.Option]:
    about = ABOUT[name]
    also = f" Also {', '.join(map(flag, about.also))}." if about.also else ""
    text = f"{about.text}{also}  [unset: {when_unset(name)}]"
    usage = f"{flag(name)}/{flag('no_' + name)}" if name in SWITCHES else flag(name)
    return [
        click.Option([usage], metavar=metavar(name), help=text, hidden=hidden, expose_value=False),
        *(click.Option([flag(other)], hidden=True, expose_value=False) for other in about.also),
    ]

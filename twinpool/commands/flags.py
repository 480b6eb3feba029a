"""The flags that the measuring commands share: where a workload comes from, and where results go."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from twinpool.settings.declaration import flag

if TYPE_CHECKING:
    from twinpool.bench.sessions import Sessions
    from twinpool.bench.workload import Workload

COUNT = click.IntRange(1, 1_000_000)


class Number(click.FloatRange):
    def __init__(self, least: float = 1e-6, most: float = 1e8) -> None:
        super().__init__(least, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number

    def _describe_range(self) -> str:
        return f"{self.min:g} to {self.max:g}"


def workload_flags(prompts: bool = True, arrivals: bool = True) -> list[click.Parameter]:
    def option(name: str, text: str, **how: Any) -> click.Option:
        return click.Option([name], help=text, **how)

    lengths = "512, or a range such as 128-1024, or a median and sigma such as 512~0.8."
    options: list[click.Parameter] = [
        option(
            "--trace",
            "A CSV or JSON file of lengths, and perhaps times. Several play one after the other. "
            "`bench` and `plan` also take a folder of agent sessions.",
            type=Path,
            metavar="FILE",
            multiple=True,
        ),
        option(
            "--columns",
            "The trace's columns, if their names are not recognised.",
            metavar="[TIME,]INPUT,OUTPUT",
        ),
        option(
            "--time-unit",
            "Of the trace's numeric times.",
            type=click.Choice(["s", "ms", "us", "ns", "days"], case_sensitive=False),
        ),
        option("--input-tokens", f"In place of a file: {lengths}  [unset: 512]", metavar="LENGTHS"),
        option("--output-tokens", "The same for answers.  [unset: 128]", metavar="LENGTHS"),
        option("--requests", "How many to take, or to make up.", type=COUNT, metavar="N"),
        option(
            "--skip",
            "How many of the file's first requests to leave out.",
            type=click.IntRange(0, 10**6),
            default=0,
            metavar="N",
        ),
        option(
            "--scale-lengths",
            "Multiplies every length, for a smaller machine.",
            type=Number(1e-4, 100),
            default=1.0,
            metavar="X",
        ),
        option(
            "--scale-pauses",
            "Multiplies the pauses in agent sessions.",
            type=Number(0, 100),
            default=1.0,
            metavar="X",
        ),
        option("--seed", "For lengths and arrivals.", type=int, default=0, metavar="N"),
    ]
    if prompts:
        options.insert(
            1,
            option(
                "--prompts",
                "A JSON or JSONL file of real prompts or messages, or ShareGPT's.",
                type=Path,
                metavar="FILE",
            ),
        )
    if arrivals:
        text = "Random arrivals in place of a trace's own: 0 is even, 1 is Poisson, more is bursty."
        options.append(option("--burstiness", text, type=Number(0, 10), metavar="X"))
    return options


def result_flags() -> list[click.Parameter]:
    return [
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON in place of a table."),
        click.Option(["--report"], type=Path, metavar="FILE", help="Also write an HTML page with charts."),
    ]


def workload_lines(load: str, workload: "Workload") -> list[str]:
    return [f"Workload: {load}.", *(f"Note: {note}." for note in workload.notes)]


def sessions_from(options: dict[str, Any]) -> "Sessions | None":
    """None unless --trace is a folder."""
    from twinpool.bench.traces.sessions import read_sessions

    if not any(path.is_dir() for path in options["trace"]):
        return None
    others = (
        "prompts",
        "input_tokens",
        "output_tokens",
        "columns",
        "time_unit",
        "burstiness",
        "skip",
        "rate",
        "report",
    )
    if name := "trace" if len(options["trace"]) > 1 else next(filter(options.get, others), None):
        raise click.UsageError(
            f"a folder of sessions cannot go with {'another ' * (name == 'trace')}{flag(name)}"
        )
    return read_sessions(options["trace"][0]).scaled(options["scale_lengths"], options["scale_pauses"])


def workload_from(options: dict[str, Any], made_up_requests: int) -> "Workload":
    """It has times unless it is a single request. Those that are made up come one a second."""
    from twinpool.bench.traces.files import TraceFormat, read_prompts, read_trace
    from twinpool.bench.workload import of_lengths, one_after_another

    for name in ("input_tokens", "output_tokens", "columns"):
        if options.get(name) == "":
            raise click.UsageError(f"{flag(name)} has an empty value")
    traces, prompts, count, skip, seed = map(options.get, ("trace", "prompts", "requests", "skip", "seed"))
    inputs, outputs, burstiness = map(options.get, ("input_tokens", "output_tokens", "burstiness"))
    if sum(map(bool, (traces, prompts, inputs))) > 1 or (traces and outputs):
        raise click.UsageError("give a trace, or prompts, or lengths, and only one of them")
    limit, skip, seed = count and count + (skip or 0), skip or 0, seed or 0
    if traces:
        columns = tuple(options["columns"].split(",")) if options["columns"] else None
        if columns and len(columns) not in (2, 3):
            raise click.UsageError(
                "--columns takes the time's name if there is one, the prompt length's and the answer length's"
            )
        told = TraceFormat(columns, options["time_unit"])
        workload = one_after_another(
            [read_trace(path, told, limit).with_ties_spread(seed) for path in traces]
        )
    elif prompts:
        workload = read_prompts(
            prompts, of_lengths("1", outputs or "128", 1, seed).items[0].output_tokens, limit
        )
    else:
        workload = of_lengths(inputs or "512", outputs or "128", limit or made_up_requests + skip, seed)
    workload = workload.slice(skip, count).scale_lengths(options["scale_lengths"])
    if (
        "burstiness" in options
        and len(workload.items) > 1
        and (burstiness is not None or not workload.rate_rps)
    ):
        rate_rps = workload.rate_rps or 1.0
        workload = workload.with_random_arrivals(1.0 if burstiness is None else burstiness, seed).at_rate(
            rate_rps
        )
    return workload

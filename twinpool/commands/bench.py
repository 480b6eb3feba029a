"""`bench`."""

import asyncio
import json
import sys
from typing import Any

import click

from twinpool.commands.flags import (
    COUNT,
    Number,
    result_flags,
    sessions_from,
    workload_flags,
    workload_from,
    workload_lines,
)


@click.command(params=[*workload_flags(), *result_flags()])
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option(
    "--rate",
    type=Number(),
    metavar="X",
    help="Requests a second, whatever comes back.  [unset: a trace's own]",
)
@click.option(
    "--concurrency",
    type=COUNT,
    metavar="N",
    help="Clients that each wait for an answer, or sessions at once.  "
    "[unset: 8, without a trace's times or a rate]",
)
@click.option("--ttft-slo-ms", type=Number(), metavar="MS", help="The SLO for time to first token.")
@click.option(
    "--itl-slo-ms", type=Number(), metavar="MS", help="The SLO for a request's p99 inter-token latency."
)
@click.option(
    "--find-goodput",
    is_flag=True,
    help="Search for the highest rate, or the most sessions, at which 90% meet the SLOs.",
)
@click.option("--model", metavar="NAME", help="[unset: the first that each server lists]")
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="TWINPOOL_BENCH_KEY",
    help="Sent to every URL. Also read from TWINPOOL_BENCH_KEY.",
)
@click.option("--text", is_flag=True, help="Make prompts of words, for a server that takes no token ids.")
@click.option(
    "--timeout-s", type=Number(), default=600.0, metavar="S", help="For each request.  [unset: 600]"
)
def bench(
    urls: tuple[str, ...], rate: float | None, concurrency: int | None, find_goodput: bool, **options: Any
) -> None:
    """Put a load to OpenAI-compatible servers, and compare them.

    The exit status is 1 if a server answered nothing.
    """
    from twinpool.bench.client import Endpoint, served_context
    from twinpool.bench.ranking import verdict_on
    from twinpool.bench.report import JSON_FORMAT, Slos
    from twinpool.bench.run import bench_each, bench_sessions, result_warnings, side_by_side
    from twinpool.bench.workload import MAX_TOKENS
    from twinpool.reports import contents, page

    page.check_report(options["report"])
    slos = Slos(options["ttft_slo_ms"], options["itl_slo_ms"])
    open_loop = rate or find_goodput or options["burstiness"] is not None
    sessions = sessions_from(options | {"rate": rate})
    if concurrency and open_loop and not sessions:
        raise click.UsageError("--concurrency excludes --rate, --burstiness and --find-goodput")
    if find_goodput and slos == Slos():
        raise click.UsageError("--find-goodput needs --ttft-slo-ms or --itl-slo-ms")
    key = (options["api_key"] or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise click.UsageError("the API key has characters that a header cannot hold")
    endpoints = [Endpoint(url, options["model"], key, options["text"], options["timeout_s"]) for url in urls]
    if sessions:
        contexts = [asyncio.run(served_context(each)) for each in endpoints]
        sessions = sessions.within(min(filter(None, contexts), default=2 * MAX_TOKENS))
        workload, concurrency = sessions.workload, concurrency or 8
        load = f"{sessions.describe()}{'' if find_goodput else f', {concurrency} at once'}"
    else:
        if not open_loop:
            del options["burstiness"]  # So that no arrivals are made up.
        workload = workload_from(options, made_up_requests=100)
        concurrency = concurrency or (None if open_loop or workload.rate_rps else 8)
        if rate:
            workload = workload.at_rate(rate)
        elif concurrency:
            workload = workload.without_times()
        load = f"{workload.describe()}{f', from {concurrency} client(s)' if concurrency else ''}"
    click.echo("\n".join(lines := workload_lines(load, workload)), err=options["as_json"])
    if sessions and concurrency:
        results = [
            bench_sessions(each, sessions, slos, concurrency, options["requests"], find_goodput)
            for each in endpoints
        ]
    else:
        results = bench_each(endpoints, workload, slos, concurrency, find_goodput)
    verdict = "" if sessions and find_goodput else verdict_on(results, slos, closed_loop=bool(concurrency))
    if options["as_json"]:
        said = {"workload": load, "notes": workload.notes, "results": [each.as_json() for each in results]}
        said |= {"conclusion": verdict, "warnings": result_warnings(results)}
        click.echo(json.dumps({"format": JSON_FORMAT, **said}, indent=2))
    else:
        click.echo(f"\n{side_by_side(results, slos)}\n{verdict}".rstrip())
    if options["report"]:
        contents.of_bench(lines, results, slos, verdict).write(options["report"])
    if not all(each.summary.ttft_ms for each in results):
        sys.exit(1)

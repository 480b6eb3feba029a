"""`tune`."""

import json
from pathlib import Path
from typing import Any

import click

from engine.errors import SetupError
from twinpool.commands.command_line import FOR_PORTS, SettingsCommand, settings_from
from twinpool.commands.flags import (
    Number,
    result_flags,
    workload_flags,
    workload_from,
    workload_lines,
)

_SHOWN = ("itl_slo_ms", "ttft_slo_ms", "gpu_memory_utilization", "max_model_len", "dtype", "load_format")
_SWEPT = ("max_num_seqs", "max_num_batched_tokens")
# On a CPU, and on a GPU.
_BATCH_SIZES = ((2, 4, 8, 16, 32, 64), (16, 32, 64, 128, 256, 512))
_BUDGETS = ((32, 64, 128, 512), (512, 1024, 2048, 8192))


def _numbers(context: click.Context, param: click.Parameter, text: str | None) -> list[int]:
    most = 4096 if param.name == "batch_sizes" else 65536  # Each sequence takes a connection.
    return [click.IntRange(1, most)(each, param, context) for each in text.split(",")] if text else []


@click.command(
    cls=SettingsCommand,
    shown=_SHOWN,
    without=(*FOR_PORTS, *_SWEPT),
    params=[*workload_flags(arrivals=False), *result_flags()],
)
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option("--latency-slo-ms", type=Number(), metavar="MS", help="An SLO for a request's whole time.")
@click.option("--min-tokens-per-s", type=Number(), metavar="X", help="The least output that will do.")
@click.option(
    "--batch-sizes", callback=_numbers, metavar="N,N", help="[unset: 2 to 64 on a CPU, 16 to 512 on a GPU]"
)
@click.option(
    "--token-budgets",
    callback=_numbers,
    metavar="N,N",
    help="[unset: 32 to 512 on a CPU, 512 to 8192 on a GPU]",
)
@click.option(
    "--output", type=Path, default="twinpool-tuned.yaml", metavar="FILE", help="[unset: twinpool-tuned.yaml]"
)
def tune(
    model_argument: str | None, batch_sizes: list[int], token_budgets: list[int], output: Path, **options: Any
) -> None:
    """Find the batch size and token budget that give the most tokens on this machine.

    Each SLO is for the 99th percentile, and --gpu-memory-utilization is the memory limit, on a
    CPU too. It takes every flag of `serve`. The exit status is 1 if no setting will do.
    """
    settings = settings_from(options, model_argument)
    from cluster.cluster import planned_workers
    from cluster.topology import TopologyConfig
    from twinpool.bench import tuning
    from twinpool.bench.own_server import OWN_USE
    from twinpool.bench.report import JSON_FORMAT, table
    from twinpool.reports import contents, page
    from twinpool.runtime import OwnController, open_runtime
    from twinpool.settings.written_files import check_writable, given_settings, write_yaml

    bounds = tuning.Bounds(
        settings.itl_slo_ms, settings.ttft_slo_ms, options["latency_slo_ms"], options["min_tokens_per_s"]
    )
    if not (bounds.itl_slo_ms or bounds.ttft_slo_ms or bounds.latency_slo_ms):
        raise click.UsageError("give an SLO: --itl-slo-ms, --ttft-slo-ms or --latency-slo-ms")
    check_writable(output)
    page.check_report(options["report"])
    workload = workload_from(
        options | {"requests": options["requests"] or tuning.SAMPLE_REQUESTS}, 0
    ).without_times()
    click.echo("\n".join(lines := workload_lines(workload.describe(), workload)), err=options["as_json"])
    with open_runtime(settings.model_copy(update=OWN_USE)) as runtime:
        assert isinstance(runtime.controller, OwnController)
        workers = planned_workers(runtime.controller.launcher, settings.part(TopologyConfig))
        on_gpu = workers.device != "cpu"
        tuner = tuning.Tuner(runtime, workload, bounds)
        trials = tuning.sweep(
            tuner.trial, batch_sizes or _BATCH_SIZES[on_gpu], token_budgets or _BUDGETS[on_gpu]
        )
    if not trials:
        raise click.UsageError("every token budget is smaller than every batch size")
    best, decoders = tuning.best_of(trials), sum(role != "prefill" for role in workers.roles)
    remark = tuning.conclusion(trials, decoders)
    said: dict[str, Any] = {"workload": workload.describe(), "notes": workload.notes, "conclusion": remark}
    said |= {"best": best and best.as_json(), "trials": [each.as_json() for each in trials]}
    click.echo(
        json.dumps({"format": JSON_FORMAT, **said}, indent=2)
        if options["as_json"]
        else f"\n{table(tuning.rows(trials))}\n"
    )
    if options["report"]:
        contents.of_tune(lines, trials, bounds, settings.model, remark).write(options["report"])
    if not best:
        raise SetupError(remark)
    chosen = {"max-num-seqs": best.batch_size, "max-num-batched-tokens": best.token_budget}
    if bounds.ttft_slo_ms or bounds.latency_slo_ms:
        # A queue would add to both, so the limit does the refusing.
        chosen |= {"max-concurrent-requests": best.batch_size * decoders, "early-refusal": False}
    write_yaml(output, "tune", remark, given_settings(settings) | chosen)
    click.echo(f"{remark}\nWrote {output} for `twinpool serve --config`.", err=options["as_json"])

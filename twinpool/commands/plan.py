"""`plan`, and `profile`, which measures what it plans with."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cluster.protocol.worker_config import DEFAULT_ITL_SLO_MS, DEFAULT_TTFT_SLO_MS
from engine.errors import SetupError
from twinpool.commands.command_line import FOR_PORTS, SettingsCommand, settings_from
from twinpool.commands.flags import (
    Number,
    result_flags,
    sessions_from,
    workload_flags,
    workload_from,
    workload_lines,
)
from twinpool.settings.declaration import Settings

if TYPE_CHECKING:
    from cluster.topology import TopologyConfig
    from engine.models.spec import ModelSpec
    from twinpool.bench.sessions import Sessions
    from twinpool.planning.question import Question

_SHOWN = (
    "ttft_slo_ms",
    "itl_slo_ms",
    "mode",
    "early_refusal",
    "prefill_workers",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_model_len",
)
_DEFAULT_SLOS = {"ttft_slo_ms": DEFAULT_TTFT_SLO_MS["cuda"], "itl_slo_ms": float(DEFAULT_ITL_SLO_MS["cuda"])}
_LINKS = click.Choice(["nvlink", "pcie", "infiniband", "ethernet"], case_sensitive=False)
_HUB_NAMES = {
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.1-70b": "meta-llama/Llama-3.1-70B-Instruct",
    "qwen3-0.6b": "Qwen/Qwen3-0.6B",
}


@click.command(
    cls=SettingsCommand,
    shown=_SHOWN,
    without=FOR_PORTS,
    params=[*workload_flags(prompts=False), *result_flags()],
)
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option(
    "--hardware",
    metavar="GPU",
    help="Take costs for a100, l40s, h100, h200, b200, or the GPU that a file describes.",
)
@click.option("--profile", type=Path, metavar="FILE", help="Take costs from a file of `twinpool profile`.")
@click.option(
    "--link", type=_LINKS, help="[unset: the GPU's own up to 8 GPUs and InfiniBand beyond, or the profile's]"
)
@click.option("--gpus", type=click.IntRange(1, 1024), metavar="N", help="GPUs to lay out.")
@click.option(
    "--rate",
    type=Number(),
    metavar="X",
    help="Requests a second. Alone, finds the fewest GPUs; with --gpus, runs each layout at it.",
)
@click.option(
    "--attainment",
    type=Number(0.5, 0.999),
    default=0.9,
    metavar="X",
    help="The share of requests that must meet both SLOs.  [unset: 0.9]",
)
@click.option("--gpu-hour-price", type=Number(), metavar="X", help="For the cost of a million tokens.")
@click.option(
    "--output",
    type=Path,
    default="twinpool-plan.yaml",
    metavar="FILE",
    help="The winner's config file. Its Helm values go beside it.  [unset: twinpool-plan.yaml]",
)
def plan(
    model_argument: str | None,
    hardware: str | None,
    profile: Path | None,
    link: str | None,
    gpus: int | None,
    rate: float | None,
    attainment: float,
    gpu_hour_price: float | None,
    output: Path,
    **options: Any,
) -> None:
    """Simulate each way to lay out some GPUs, and rank them by goodput. It needs no GPU.

    MODEL is a hub name, a folder or a built-in shape such as llama-3.1-8b. It takes every flag of `serve`.
    """
    settings = settings_from(options, model_argument)
    from cluster.protocol.worker_config import EngineConfig
    from cluster.topology import SHAPE, TopologyConfig
    from engine.distributed.parallel import Parallel
    from engine.platforms.host import usable_cores
    from twinpool.bench.report import Slos
    from twinpool.planning import planner
    from twinpool.planning.answer import Answer
    from twinpool.planning.prices.gpus import GPUS_PER_NODE, gpu_named, link_bytes_per_s
    from twinpool.planning.profiles.hardware import estimate_profile
    from twinpool.planning.profiles.profile import Profile
    from twinpool.planning.question import MAX_SIMULATED, Question
    from twinpool.planning.simulation.deployment import Deployment
    from twinpool.reports import contents, page
    from twinpool.settings.written_files import check_writable, given_settings

    topology = settings.part(TopologyConfig)
    gpus = gpus or (topology.count and Deployment(topology, EngineConfig()).gpus)
    for wanted, given in (
        ("either --hardware or --profile", bool(hardware) != bool(profile)),
        ("--gpus or --rate", gpus or rate),
    ):
        if not given:
            raise click.UsageError(f"give {wanted}")
    settings = settings.model_copy(
        update={name: ms for name, ms in _DEFAULT_SLOS.items() if not getattr(settings, name)}
    )
    gpu = gpu_named(hardware) if hardware else None
    values = output.with_name(f"{output.stem}-values.yaml")
    for path in (output, values):
        check_writable(path)
    page.check_report(options["report"])
    sessions = sessions_from(options | {"rate": rate})
    workload = sessions.workload if sessions else workload_from(options, made_up_requests=2000)
    if not sessions and not 1 < len(workload.items) <= MAX_SIMULATED:
        raise SetupError(
            f"the workload has {len(workload.items):,} request(s); "
            f"take 2 to {MAX_SIMULATED:,} with --requests"
        )
    measured, spec = Profile.read(profile) if profile else None, _spec(settings)
    if measured and not measured.fits(spec):
        raise SetupError(f"{profile} is not of {settings.model}: it has {measured.basis}")
    measured = measured and replace(measured, spec=spec)  # Its context may be longer.
    if measured and link:
        measured = replace(
            measured,
            link_bytes_per_s=link_bytes_per_s(link),
            basis=f"{measured.basis}, and {link}'s data sheet",
        )

    @cache
    def costs(link: str | None, shape: Parallel) -> Profile:
        if gpu:
            return estimate_profile(spec, gpu, link, shape, settings.quantization)
        if not measured or measured.parallel != shape:
            raise SetupError(f"{profile} is of {measured and measured.parallel} workers, and not of {shape}")
        return measured

    def question_for(gpus: int) -> Question:
        slos = Slos(settings.ttft_slo_ms, settings.itl_slo_ms, attainment)
        pools = topology.prefill_workers, topology.decode_workers
        question = Question(
            {}, workload, slos, settings.part(EngineConfig), settings.mode, *pools, settings.refuses_early
        )
        sized = any(name.endswith(SHAPE[:2]) for name in settings.model_fields_set)
        between = link or ("infiniband" if gpus > GPUS_PER_NODE else None)
        return question.with_shapes(spec, partial(costs, between), topology if sized else None)

    if sessions and gpus:
        return _plan_sessions(question_for(gpus), topology, gpus, sessions, options["as_json"])
    with closing(planner.Planner(usable_cores())) as searcher:
        count = gpus or searcher.fewest_gpus(question_for, rate or 0)
        if not count:
            raise SetupError(
                f"no number of GPUs up to {planner.MAX_GPUS} meets the SLOs at {rate:g} a second; "
                "with --gpus, the table shows which SLO is missed"
            )
        question = question_for(count)
        candidates = searcher.rank(question, count, rate if gpus else None)
        name, wanted_rps = gpu.name if gpu else "device(s)", None if gpus else rate
        answer = Answer(question, count, candidates, name, wanted_rps, gpu_hour_price)
        if not answer.candidates:
            raise SetupError(f"{count} GPU(s) cannot be divided into those workers")
        if options["report"]:
            contents.of_plan(answer, searcher).write(options["report"])
    lead = "" if gpus else f"The fewest GPUs for {rate:g} requests a second: {count}.\n"
    click.echo(json.dumps(answer.as_json(), indent=2) if options["as_json"] else lead + answer.text())
    if answer.candidates[0].goodput_rps != 0:
        real = (
            {"model": _HUB_NAMES.get(settings.model.lower(), settings.model)}
            if settings.load_format != "dummy"
            else {}
        )
        answer.write(output, values, given_settings(settings) | real)
        click.echo(f"Wrote {output} for `twinpool serve --config`, and {values} for Helm.", err=True)
    return None


def _plan_sessions(
    question: "Question", topology: "TopologyConfig", gpus: int, sessions: "Sessions", as_json: bool
) -> None:
    from engine.platforms.host import usable_cores
    from twinpool.planning import sessions as planning
    from twinpool.planning.simulation.deployment import limits_of

    profiles, slos = question.profiles.values(), question.slos
    sessions = sessions.within(max(limits_of(each, question.engine_config, "decode")[1] for each in profiles))
    found = planning.rank(question, topology, gpus, sessions, usable_cores())
    basis = question.profile_of(found[0].deployment).basis
    lines = workload_lines(sessions.describe(), sessions.workload)
    lines.append(
        f"SLOs: TTFT {slos.ttft_slo_ms:g} ms and ITL {slos.itl_slo_ms:g} ms. Step times are from {basis}."
    )
    click.echo(
        json.dumps(planning.as_json(found, lines), indent=2) if as_json else planning.as_text(found, lines)
    )


@click.command(
    cls=SettingsCommand,
    shown=("mode", "workers", "device", "dtype", "load_format", "cpu_threads"),
    without=FOR_PORTS,
)
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option(
    "--seconds", type=Number(1, 3600), default=60.0, metavar="S", help="How long to time steps.  [unset: 60]"
)
@click.option(
    "--output",
    type=Path,
    default="twinpool-profile.json",
    metavar="FILE",
    help="[unset: twinpool-profile.json]",
)
def profile(model_argument: str | None, seconds: float, output: Path, **options: Any) -> None:
    """Measure what MODEL's steps cost on this machine, for `plan`.

    It takes every flag of `serve`. Workers that will share cores should be measured sharing them.
    """
    settings = settings_from(options, model_argument)
    from twinpool.planning.profiles.measure import measure
    from twinpool.settings.written_files import check_writable

    check_writable(output, ours='{"format"')
    measured = measure(settings, seconds)
    output.write_text(measured.text(), "utf-8")
    click.echo(f"Wrote {output}: {measured.basis}.")


def _spec(settings: Settings) -> "ModelSpec":
    from engine import collector

    with collector.paused():
        from twinpool.serving.model import fetch_spec

        return replace(fetch_spec(settings)[1], fp8_kv=settings.kv_cache_dtype == "fp8")

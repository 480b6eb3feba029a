"""Keeps the cluster busy with a batch's lines."""

import asyncio
import logging
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Never

from tqdm import tqdm

from engine.errors import SetupError
from twinpool.errors import RequestError
from twinpool.frontends.batch.lines import Line, read_lines
from twinpool.frontends.batch.results import Results
from twinpool.frontends.routes import OPENAI_ROUTES
from twinpool.runtime import Runtime, in_ray_job, open_runtime
from twinpool.serving.admission import RequestContext, request_id
from twinpool.serving.service import Service
from twinpool.settings.declaration import Settings

log = logging.getLogger("twinpool")

_LINES_PER_WORKER = 512  # Under way at once: twice what a GPU runs, so that its queue is never empty.
_RETRY_S = 0.2
# Nobody watches a batch's streams, so its steps are as large as they can be.
_BATCH_DEFAULTS = {"itl_slo_ms": 3_600_000.0, "log_requests": False}


def run(source: Path, target: Path, settings: Settings) -> None:
    if in_ray_job() and not target.is_absolute():
        log.warning("%s is in the job's working folder, which Ray deletes; give an absolute path", target)
    if source.resolve() == target.resolve():
        raise SetupError(f"{source} is both the input and the output")
    lines = requests = 0
    for line in read_lines(source):
        lines, requests = lines + 1, requests + (not line.problem)
    if lines and not requests:
        first = next(read_lines(source))
        raise SetupError(
            f"no line of {source} is a request in OpenAI's batch format. Line {first.number}: {first.problem}"
        )
    unset = {name: value for name, value in _BATCH_DEFAULTS.items() if name not in settings.model_fields_set}
    with Results(target, (*settings.model_names, *settings.adapters)) as results:
        if results.unchecked:
            log.warning(
                "%d results in %s do not record their requests, so they are matched by custom_id alone",
                results.unchecked, target,
            )  # fmt: skip

        def left() -> Iterator[Line]:
            return filter(None, map(results.to_do, read_lines(source)))

        if count := sum(1 for _ in left()):
            with open_runtime(settings.model_copy(update=unset), may_fork=True) as runtime:
                asyncio.run(_run(runtime, left(), results, lines, lines - count))
    log.info(
        "%s has %d results, %d of them from this run; %d are errors",
        target, results.earlier + results.written, results.written, results.errors,
    )  # fmt: skip


async def _run(runtime: Runtime, lines: Iterator[Line], results: Results, total: int, done: int) -> None:
    service = runtime.service()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)

    async def work(bar: "tqdm[Never]") -> None:
        for line in lines:  # Shared by all of them, so the file is read only as fast as it is served.
            line_id = request_id(None)
            results.add(line, line_id, await _answer(service, line, line_id))
            bar.update()
            await asyncio.sleep(0)  # A run of bad lines must not starve the workers' heartbeats.

    tasks: list[asyncio.Task[None]] = []
    try:
        await service.cluster.start()
        width = min(
            service.service_config.max_concurrent_requests,
            _LINES_PER_WORKER * len((await service.cluster.snapshot()).workers),
        )
        every_s = 0.2 if sys.stderr.isatty() else 10
        with tqdm(total=total, initial=done, unit="request", mininterval=every_s, smoothing=0.02) as bar:
            tasks = [asyncio.create_task(work(bar)) for _ in range(width)]
            await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await service.cluster.stop()


async def _answer(service: Service, line: Line, line_id: str) -> dict[str, object] | RequestError:
    if line.problem:
        return RequestError(f"Line {line.number} is not a request: {line.problem}.", code="invalid_line")
    while True:
        try:
            with service.admit(context := RequestContext(line.url, line_id), len(line.body)):
                return await (await OPENAI_ROUTES[line.url](service, context, line.body)).whole()
        except RequestError as error:
            if error.status == 503:  # Not the line's fault, so it gets no result.
                raise SetupError(f"{error} Run the same command again to go on") from None
            if error.status != 429:
                return error
        await asyncio.sleep(_RETRY_S)

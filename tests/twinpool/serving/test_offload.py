"""The front end's sandboxes, started as the Python API starts them."""

import asyncio
from contextlib import closing
from functools import partial

import psutil
import pytest

from tests.support.costly import SLOW_REGEX
from tests.support.server import wait_until
from twinpool.errors import RequestError
from twinpool.frontends.openai.translation import translate_completion
from twinpool.serving.model import describe_model
from twinpool.serving.offload import Offloader
from twinpool.serving.service import _check
from twinpool.serving.validation import Validator
from twinpool.settings.declaration import Settings

RULES = Validator(259, 8192, 8191, (1,), {})


def test_a_spawned_server_gives_the_same_answers_and_work_that_is_given_up_stops(tiny_folder):
    model = describe_model(Settings(model=str(tiny_folder)))
    check = partial(_check, translate_completion, b"", 0, RULES)
    body = b'{"prompt": "%b", "seed": 1, "guided_regex": "a+"}' % (b"tide " * 1000)

    def processes():
        return set(psutil.Process().children(recursive=True))

    async def scenario(offloader):
        assert await offloader.read(check, body) == check(model, body)
        with pytest.raises(RequestError, match="10000 tokens") as refusal:
            await offloader.read(check, body.replace(b"tide", b"high tide"))
        assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")

        await offloader.check_grammar('start: "a"', "x")  # Its sandbox is used again below.
        earlier = processes()
        slow = [asyncio.create_task(offloader.check_grammar(f"start: /{SLOW_REGEX}/", "x")) for _ in range(3)]
        await offloader.check_grammar('start: "yes" | "no"', "x")
        (sandbox,) = await asyncio.to_thread(wait_until, lambda: processes() - earlier)
        assert not any(each.done() for each in slow)
        for each in slow:
            each.cancel()
        await asyncio.wait(slow)
        return sandbox

    with closing(Offloader(model)) as offloader:
        sandbox = asyncio.run(scenario(offloader))
        wait_until(lambda: not sandbox.is_running())

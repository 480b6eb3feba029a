"""`--speculative-model` on real processes."""

import os
import signal

import pytest

from engine.errors import SetupError
from tests.end_to_end.test_parallel import ALL_SHAPES
from tests.support.models import Oracle, save_tiny, save_with_draft
from tests.support.server import Server
from twinpool.serving.model import describe_model
from twinpool.settings.declaration import Settings

ACCEPTED = 'twinpool_speculative_tokens_total{outcome="right"}'


def test_drafting_goes_on_after_a_hand_off_and_after_its_worker_dies(tmp_path):
    # Wide enough that its step costs many of the draft model's.
    main, draft = save_with_draft(tmp_path, layers=24, intermediate_size=12_000)
    pools = ["--prefill-workers", 1, "--decode-workers", 2, "--mode", "disaggregated", "--launcher", "local"]
    with Server(main, "--speculative-model", draft, "--itl-slo-ms", 5000, *pools) as server:
        server.wait_until_ready()
        token_ids, logprobs, victim = [], [], None
        for event in server.complete(list(range(3, 60)), 400, stream=True):
            token_ids += event.choices[0].token_ids
            logprobs += event.choices[0].logprobs.token_logprobs
            if len(token_ids) > 60 and not victim:
                (victim,) = (each for each in server.workers("decode") if each["running"])
                os.kill(victim["pid"], signal.SIGSTOP)
                accepted_before = server.metrics()[ACCEPTED]
                os.kill(victim["pid"], signal.SIGKILL)
        assert 0 < accepted_before < server.metrics()[ACCEPTED]
        assert len(token_ids) == 400
        Oracle(main).check_greedy(range(3, 60), token_ids, logprobs)


@ALL_SHAPES
def test_the_leader_of_two_ranks_drafts_for_both(tmp_path):
    main, draft = save_with_draft(tmp_path, layers=24, intermediate_size=12_000)
    with Server(main, "--speculative-model", draft, "--itl-slo-ms", 5000, "-tp", 2) as server:
        server.wait_until_ready()
        (choice,) = server.complete(list(range(3, 60)), 100).choices
        assert server.metrics()[ACCEPTED] > 0
        Oracle(main).check_greedy(range(3, 60), choice.token_ids, choice.logprobs.token_logprobs)


def test_a_draft_model_with_another_tokenizer_is_refused(smol_folder, tmp_path):
    with pytest.raises(SetupError, match=r"--speculative-model .*: 25\d of its 259 tokens are not the main"):
        describe_model(Settings(model=str(smol_folder), speculative_model=str(save_tiny(tmp_path))))


@pytest.mark.parametrize("other", [{"speculative_tokens": 0}, {"pipeline_parallel_size": 2}])
def test_settings_that_leave_it_no_use_are_refused(other):
    with pytest.raises(ValueError, match="--speculative-model cannot go with"):
        Settings(model="m", speculative_model="d", **other)

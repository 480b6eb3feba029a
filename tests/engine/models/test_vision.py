"""Models that see, from a chat's body to its tokens, against transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cluster.protocol.messages import Submit
from engine.errors import SetupError
from engine.execution.kv_cache import KVCache
from engine.execution.profiling import peak_bytes
from engine.execution.runner import Runner
from engine.kernels.reference import ReferenceKernels
from tests.support.architectures import hand_off
from tests.support.images import FAMILIES, VisionOracle, chat_request, message, picture, save_seeing
from tests.support.models import CPU, edit_weights, load_runner
from tests.support.policy import Bench
from twinpool.serving.model import describe_model
from twinpool.settings.declaration import Settings

TWO_TURNS = [
    message("Compare", picture(1), "with", picture(2, (90, 260))),
    {"role": "assistant", "content": "They differ."},
    message(picture(3, (64, 64)), "And this?"),
]


def load(folder, **settings):
    model = describe_model(Settings(model=str(folder), **settings))
    backend = settings.get("model_impl", "auto")
    runner = load_runner(folder, blocks=512, backend=backend, vision=model.spec.vision)
    return SimpleNamespace(folder=folder, model=model, runner=runner, oracle=VisionOracle(folder))


@pytest.fixture(
    scope="module", params=[pytest.param(each, marks=pytest.mark.xdist_group(each)) for each in FAMILIES]
)
def seeing(request, tmp_path_factory):
    return load(save_seeing(tmp_path_factory.mktemp("seeing"), request.param))


def bench_of(seeing, **limits):
    model = seeing.runner.model
    cache = KVCache(model.spec, 512, torch.float32, CPU)
    cache.storage.fill_(torch.nan)
    return Bench(runner=Runner(model, cache), kv_blocks=512, **limits)


def run(bench, request, id):
    bench.handle(Submit(replace(request, id=id, arrival=id)))
    bench.finish()
    return bench.samples(id)


@pytest.mark.parametrize("chunk", [19, 4096])
def test_several_images_beside_other_requests_match_transformers(seeing, chunk):
    conversations = [[message("No image here.")], TWO_TURNS, [message(picture(4), picture(4), "Twice")]]
    requests = [chat_request(seeing.model, each, max_tokens=12) for each in conversations]
    bench = bench_of(seeing, max_batch_prefill_tokens=chunk)
    for id, request in enumerate(requests, 1):
        bench.handle(Submit(replace(request, id=id, arrival=id)))
    bench.finish_overlapped()
    for id, (messages, request) in enumerate(zip(conversations, requests, strict=True), 1):
        seeing.oracle.check_samples(messages, request, bench.samples(id))
    assert bench.is_clean


def test_a_decode_worker_needs_no_pixels(seeing):
    request = replace(chat_request(seeing.model, TWO_TURNS), id=1)
    seeing.oracle.check_samples(TWO_TURNS, request, hand_off(seeing.runner.model, request, blocks=512))


def test_a_later_turn_skips_the_encoder_and_another_image_shares_nothing(seeing):
    bench, first = (
        bench_of(seeing),
        [message("What is in this picture, in a few words?", picture(1), "Thanks.")],
    )
    encoder, request = bench.policy.scheduler.encoder, chat_request(seeing.model, first)
    run(bench, request, 1)
    assert encoder.encoded_tiles == len({tile.digest for tile in request.tiles})

    later, before = (
        [*first, {"role": "assistant", "content": "Shapes."}, message("Which?")],
        encoder.encoded_tiles,
    )
    request = chat_request(seeing.model, later)
    seeing.oracle.check_samples(later, request, run(bench, request, 2))
    assert encoder.encoded_tiles == before and bench.tokens(2)[0].cached_tokens >= request.tiles[-1].end - 16

    other = [message("What is in this picture, in a few words?", picture(2), "Thanks.")]
    request = chat_request(seeing.model, other)
    assert request.prompt == chat_request(seeing.model, first).prompt
    seeing.oracle.check_samples(other, request, run(bench, request, 3))
    assert bench.tokens(3)[0].cached_tokens <= request.tiles[0].position


def test_the_encoder_stays_within_the_memory_that_it_claims(seeing):
    encoder, (tile, *_) = seeing.runner.model.encoder, chat_request(seeing.model, TWO_TURNS).tiles

    @torch.no_grad()
    def encode():
        encoder.begin(tile)
        encoder.finish()

    assert peak_bytes(encode, CPU) <= encoder.memory_bytes(
        seeing.model.spec.vision.most_tile_tokens, tile.tokens
    )


@torch.no_grad()
def test_slices_follow_the_work_that_was_planned_and_change_nothing(seeing):
    encoder, (tile, other, *_) = seeing.runner.model.encoder, chat_request(seeing.model, TWO_TURNS).tiles
    encoder.begin(tile)
    whole = encoder.finish()
    encoder.begin(other)
    encoder.advance(other.flops / 2)  # It is given up.
    encoder.begin(tile)
    for tenth in range(1, 10):
        encoder.advance(tile.flops * tenth / 10)
        assert encoder._pass.flops == pytest.approx(tile.flops * tenth / 10, abs=0.25 * tile.flops)
    assert torch.equal(encoder.finish(), whole)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_gemma_3_with_the_reference_kernels_in_both_back_ends(tmp_path, backend):
    model = describe_model(Settings(model=str(save_seeing(tmp_path, "Gemma 3")), model_impl=backend))
    kernels = ReferenceKernels(CPU, torch.float32)
    runner = load_runner(tmp_path, 512, kernels=kernels, backend=backend, vision=model.spec.vision)
    request = chat_request(model, TWO_TURNS)
    samples = run(Bench(runner=runner, kv_blocks=512, max_batch_prefill_tokens=50), request, 1)
    VisionOracle(tmp_path).check_samples(TWO_TURNS, request, samples)


def test_a_checkpoint_without_its_tower_says_how_to_serve_its_text(tmp_path):
    save_seeing(tmp_path, "Gemma 3")
    edit_weights(
        tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "vision" not in name}
    )
    with pytest.raises(SetupError, match=r"no tensor .*vision_tower.*--language-model-only"):
        load(tmp_path)
    assert load(tmp_path, language_model_only=True).runner.model.encoder is None

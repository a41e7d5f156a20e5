"""The default's chunks, and its room for split-K, on an H100."""

import random

import pytest
import torch
from budgets import H100, explained_on, phases_of

from flce.backends.base import MOST_ROUNDINGS
from flce.bench.measure import MIB
from flce.plan.linear import plan_linear


def phase_of(*sizes, device=H100, **options):
    return phases_of(explained_on(device, *sizes, **options))[0]


def planned_tokens(*sizes, **options):
    return phase_of(*sizes, **options).tokens


def test_default_chunks_stop_growing_with_the_batch():
    sizes = [planned_tokens(tokens) for tokens in (100, 16384, 32768, 163840, 1638400)]
    assert sizes == [128, 2048, 4096, 4096, 4096]


def test_default_chunks_are_even_and_a_given_size_is_kept():
    assert planned_tokens(4097) == 1536
    assert planned_tokens(4097, chunk_size=2048) == 2048


@pytest.mark.parametrize(
    "wide", [{"dtype": torch.float16, "backend": "cublas"}, {"accum_dtype": torch.float32}]
)
def test_scratch_takes_the_place_of_the_rounded_copy_of_a_wide_dw(wide):
    assert planned_tokens(16384, 4096, 256000) == 2048
    assert planned_tokens(16384, 4096, 256000, **wide) == 4096


@pytest.mark.parametrize(
    ("sizes", "tokens"),
    [
        ((16384, 3584, 256000), 3584),  # 392 tiles on 132 SMs
        ((6001, 2560, 262208), 3328),  # 260
        ((32768, 768, 128256), 5632),  # 132
        ((5300, 4096, 128256), 2048),  # 256, where even chunks would have 224
    ],
)
def test_a_chunk_grows_until_dgrad_fills_its_waves(sizes, tokens):
    assert planned_tokens(*sizes) == tokens


def test_waves_are_those_of_the_device():
    assert planned_tokens(14336, 4096, 128256) == 2048
    assert planned_tokens(14336, 4096, 128256, device=H100._replace(sms=114)) == 3584


@pytest.mark.parametrize("max_scratch", [None, 400 * MIB], ids=["default", "budget"])
def test_ranks_with_other_numbers_of_sms_cut_the_same_chunks(max_scratch):
    shard = explained_on(H100, 14336, 4096, 128256, max_scratch=max_scratch).passes[0].problem
    shard = shard.with_options(
        shards=2, vocab=2 * 128256, largest_shard=128256, smallest_shard=128256
    )
    plans = [plan_linear(shard._replace(device=H100._replace(sms=sms))) for sms in (132, 114)]
    phases = [[placed.phase for placed in plan.phases] for plan in plans]
    assert phases[0] == phases[1]


@pytest.mark.parametrize(
    ("sizes", "options", "tokens"),
    [
        ((16384, 1536, 151936), {}, 4096),
        ((16384, 768, 256000), {}, 4096),
        ((5632, 768, 128256), {}, 2816),
        ((16384, 3584, 256000), {"backend": "cublas"}, 4096),
    ],
    ids=["two splits fill them", "too many logits", "all the logits", "another route"],
)
def test_where_a_chunk_does_not_grow(sizes, options, tokens):
    assert planned_tokens(*sizes, **options) == tokens


def test_a_last_chunk_has_memory_to_split_unless_memory_is_short():
    five_tiles_in_four_splits = 4 * 5 * 256
    assert phase_of(16384, 4096, 128256).split_k_rows >= five_tiles_in_four_splits
    tight = phase_of(16384, 4096, 128256, max_scratch=550 * MIB)
    assert (tight.tokens, tight.split_k_rows) == (2048, 2048)


def test_a_wide_head_works_in_place_with_more_than_64_mib():
    plan = explained_on(H100, 6001, 8192, 128256)
    assert "in dW's own memory" in plan.reason
    assert plan.products == 3
    assert plan.scratch_bytes < 150 * MIB


@pytest.mark.parametrize("seed", range(4))
def test_any_default_takes_three_gemms_in_bounded_chunks(seed):
    draw = random.Random(seed)
    for _ in range(25):
        hidden, vocab = 64 * draw.randint(8, 128), draw.randint(30000, 262208)
        total = draw.randint(hidden + 1, 16384)
        plan = explained_on(H100, total, hidden, vocab)
        (phase,) = phases_of(plan)
        assert plan.products == 3
        assert total <= MOST_ROUNDINGS * phase.tokens
        assert phase.tokens * vocab <= max(2**30, 4096 * vocab)
        assert total <= phase.tokens or phase.tokens % 256 == 0

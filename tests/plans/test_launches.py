"""A plan passes the driver exactly what the ordinary launch does, for every op."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES
from tests.plans.driver import compare, listening, warm
from tokensieve import (
    cdpruner,
    divprune,
    evs,
    patch_attention,
    patch_merge,
    patch_reuse,
    pixelprune,
    ref2va,
    step_cache,
    text_diffusion,
    unmask,
    vidcom2,
)
from tokensieve.kernels import _plans
from tokensieve.step_cache import _streams

LONG, BYTE = torch.int64, torch.uint8


def bound(function, *args, **kwargs):
    return functools.partial(function, *args, **kwargs, backend="triton")


def step(new, n):
    logits = new(2, 3, 5, 9), new(2, 3, 6, 9)
    rows = {name: new(2, dtype=LONG) for name in ("reveal_counts", "seeds", "lengths", "u_offsets")}
    options = {"mask_id": n(8), "step_index": n(3), "guidance_scale": n(1.0)}
    return bound(unmask.step, new(2, 3, 5, dtype=LONG), *logits, **rows, **options)


def step_on_the_device(new, n):
    rows = {name: new(2, dtype=LONG) for name in ("reveal_counts", "seeds")}
    options = {"mask_id": 8, "step_index": new(dtype=LONG), "class_temperature": n(1.0)}
    return bound(unmask.step, new(2, 3, 5, dtype=LONG), *[new(2, 3, 5, 9)] * 2, **rows, **options)


def mixed_step(new, n):
    rows = {name: new(2, dtype=LONG) for name in ("reveal_counts", "seeds")}
    rows |= {name: new(2) for name in ("guidance_scale", "class_temperature")}
    options = {"mask_id": 8, "step_index": n(3), "position_temperature": n(1.0)}
    return bound(unmask.step, new(2, 3, 5, dtype=LONG), *[new(2, 3, 5, 9)] * 2, **rows, **options)


def reveal(new, n):
    tensors = new(2, 3, 5, dtype=LONG), new(2, 3, 5, dtype=LONG), new(2, 3, 5)
    return bound(unmask.apply_reveal, *tensors, n(2), 8, n(1.0), 0.0)


def text_step(new, n):
    options = {"mask_id": n(8), "step_index": n(3), "reveal_counts": n(1), "threshold": n(0.5)}
    tokens, seeds = new(2, 5, dtype=LONG), new(2, dtype=LONG)
    return bound(text_diffusion.step, tokens, new(2, 5, 9), seeds=seeds, **options)


def sampled_text_step(new, n):
    rows = {name: new(2, dtype=LONG) for name in ("reveal_counts", "seeds", "step_index")}
    options = {"mask_id": 8, "temperature": n(1.0), "top_k": n(3), "top_p": n(0.5)}
    options |= {"edit_threshold": n(0.5), "editable": new(2, 5, dtype=torch.bool)}
    options |= {"u_logits": new(2, 5, 9), "guidance_scale": n(1.0), "score": "entropy"}
    return bound(text_diffusion.step, new(2, 5, dtype=LONG), new(2, 5, 9), **rows, **options)


def mixed_text_step(new, n):
    rows = {name: new(2) for name in ("temperature", "guidance_scale", "edit_threshold")}
    options = {"mask_id": 8, "step_index": n(3), "top_k": n(3), "u_logits": new(2, 5, 9)}
    tokens, seeds = new(2, 5, dtype=LONG), new(2, dtype=LONG)
    return bound(text_diffusion.step, tokens, new(2, 5, 9), seeds=seeds, **rows, **options)


def attend(new, n):
    rows, tables = (new(5, 3, 16) for _ in range(3)), (new(x, dtype=LONG) for x in (7, 9, 4, 4))
    return bound(patch_attention.attend, *rows, *tables, bias=new(9), scale=0.5 + n(0.5))


def pairs(new):
    return [new(2, 3, 16), new(5, 7)], [new(2, 3, 16), new(5, 7)]


def statistics(new):
    return (new(4, dtype=torch.float32).contiguous().fill_(1) for _ in range(2))


# Each takes a maker of tensors and a maker of numbers, and gives a call.
OPS = {
    "vidcom2_select": lambda new, n: bound(vidcom2.select, new(3, 5, 16), n(0.5)),
    "vidcom2_select, flat": lambda new, n: bound(
        vidcom2.compute_retention_mask, new(12, 16, exact=True), (n(3), 4, 4), 2, n(0.5)
    ),
    "vidcom2_select_count": lambda new, n: bound(vidcom2.select, new(3, 4, 16), keep=n(4)),
    "vidcom2_low_variance_channels": lambda new, n: bound(
        vidcom2.low_variance_channels, new(3, 5, 16), n(1)
    ),
    "vidcom2_gaussian_similarity": lambda new, n: bound(
        vidcom2.gaussian_similarity, new(3, 5, 16), new(4, dtype=LONG)
    ),
    "evs_select": lambda new, n: bound(evs.select, new(3, 5, 16), n(0.5)),
    "patch_reuse_select": lambda new, n: bound(patch_reuse.select, new(3, 5, 16), n(0.5)),
    "patch_reuse_select, pixels": lambda new, n: bound(
        patch_reuse.select, new(2, 3, 8, 9), n(0.5), patch_size=n(4)
    ),
    "patch_reuse_spread": lambda new, n: bound(
        patch_reuse.spread, new(3, 5, 16), new(3, 5, dtype=torch.bool), n(0.5)
    ),
    "patch_reuse_spread, never": lambda new, n: bound(
        patch_reuse.spread, new(3, 5, 16), new(3, 5, dtype=torch.bool), torch.inf
    ),
    "patch_attention_attend": attend,
    "patch_merge_merge": lambda new, n: bound(
        patch_merge.merge, new(2, 8, 16), new(2, 8, dtype=torch.float32), n(1)
    ),
    "pixelprune_select": lambda new, n: bound(pixelprune.select, new(3, 5, 16), n(0.5)),
    "pixelprune_select, a batch": lambda new, n: bound(pixelprune.select, new(2, 3, 5, 16), n(0.0)),
    "cdpruner_select": lambda new, n: bound(
        cdpruner.select, new(2, 7, 16), new(7, 16), n(1), relevance_weight=n(1.0)
    ),
    "cdpruner_select, given": lambda new, n: bound(
        cdpruner.select, new(7, 16), None, n(1), relevance=new(7), weighting="exp", split=True
    ),
    "cdpruner_relevance": lambda new, n: bound(cdpruner.relevance, [new(7, 16)] * 2, new(7, 16)),
    "cdpruner_greedy_map": lambda new, n: bound(cdpruner.greedy_map, new(7, 7), n(1)),
    "divprune_select": lambda new, n: bound(divprune.select, new(2, 7, 16), n(1)),
    "unmask_step": step,
    "unmask_step, on the device": step_on_the_device,
    "unmask_step, mixed": mixed_step,
    "unmask_predict_tokens_with_scoring": lambda new, n: bound(
        unmask.predict_tokens_with_scoring, new(2, 3, 5, 9), new(2, 3, 5, 9), n(8), n(1.0), 0.0
    ),
    "unmask_apply_reveal": reveal,
    "text_diffusion_step": text_step,
    "text_diffusion_step, sampled": sampled_text_step,
    "text_diffusion_step, mixed": mixed_text_step,
    "step_cache_relative_l1": lambda new, n: bound(step_cache.relative_l1, *pairs(new)),
    "step_cache_magnitude_ratio": lambda new, n: bound(step_cache.magnitude_ratio, *pairs(new)),
    "step_cache_l1_sums": lambda new, n: bound(_streams.l1_sums, *pairs(new), True),
    "step_cache_residual_sums": lambda new, n: bound(
        _streams.residual_sums, *pairs(new), [x.contiguous() for x in pairs(new)[0]]
    ),
    "step_cache_snapshot": lambda new, n: bound(_streams.snapshot, pairs(new)[0]),
    "step_cache_store_residuals": lambda new, n: bound(_streams.store_residuals, *pairs(new)),
    "step_cache_apply_residuals": lambda new, n: bound(_streams.apply_residuals, *pairs(new)),
    "step_cache_apply_forecast": lambda new, n: bound(
        _streams.apply_forecast,
        pairs(new)[0],
        [x.contiguous() for x in pairs(new)[0]],
        pairs(new)[0],
        2,
        3,
    ),
    "ref2va_normalize_pixels": lambda new, n: bound(
        ref2va.normalize_pixels, new(2, 2, 5, 3, dtype=BYTE, exact=True), (n(0.5), 0.0, 1)
    ),
    "ref2va_visual_anchor": lambda new, n: bound(
        ref2va.visual_anchor,
        [new(1, 8, 2, 2, 6, exact=True), new(1, 8, 2, 2, 6, exact=True)],
        *statistics(new),
        clean_time=n(1.0),
    ),
    "ref2va_audio_anchor": lambda new, n: bound(
        ref2va.audio_anchor, [new(2, 4, 7, exact=True)], *statistics(new)
    ),
}


def test_every_op_is_here():
    names = {op.name().removeprefix("tokensieve::") for op in _plans.OPS}
    assert {name.partition(",")[0] for name in OPS} == names - {"cdpruner_select_ragged"}


def plain(name):
    return OPS[name](
        lambda *shape, dtype=None, exact=0: torch.empty(shape, dtype=dtype), lambda x: x
    )


def check(call):
    return compare(call, (call.args, call.keywords))


def check_with_other_tensors(name, compiles):
    with listening(compiles=compiles):
        first = warm(plain(name))
        assert check(plain(name))
        assert check(first)


@pytest.mark.parametrize("name", OPS)
def test_a_plan_serves_other_tensors(compiler, name):
    compiler(check_with_other_tensors, name, False)


@pytest.mark.parametrize("name", ["unmask_step", "step_cache_l1_sums"])
def test_with_kernels_that_are_really_compiled(compiler, name):
    compiler(check_with_other_tensors, name, True)


class Maker:
    """Tensors and numbers by a list of choices, where each 0 is the plainest."""

    def __init__(self, choices, ones):
        self.choices, self.ones, self.made = iter(choices), ones, []
        self.dtype = self.choose(DTYPES)
        self.storage = torch.empty(2**16, dtype=BYTE)

    def choose(self, options):
        return options[next(self.choices, 0) % len(options)]

    def tensor(self, *shape, dtype=None, exact=False):
        dtype = self.choose([LONG, torch.int32]) if dtype is LONG else dtype or self.dtype
        shape = shape if exact else tuple(1 if n in self.ones else n for n in shape)
        twins = [x for x in self.made if (x.shape, x.dtype) == (shape, dtype)]
        source = self.choose(["own", "shared", "twin", "alias of a twin", "odd base"])
        if "twin" in source and twins:
            return twins[0] if source == "twin" else twins[0].view(shape)
        storage = self.storage if source == "shared" else torch.empty_like(self.storage)
        if source == "odd base":
            storage = torch.from_numpy(storage.numpy()[dtype.itemsize :])
        order = self.choose([range(len(shape))[::-1], range(len(shape))])
        strides, stride = [0] * len(shape), self.choose([1, 1, 2])
        for dimension in order:
            strides[dimension], stride = stride, stride * shape[dimension] + self.choose([0, 0, 16])
        offset = self.choose([0, 1, 3, 16])
        self.made.append(storage.view(dtype).as_strided(shape, strides, offset))
        return self.made[-1]

    def number(self, x):
        if isinstance(x, int):
            return self.choose([x, x, np.int64(x), torch.tensor(x)])
        return self.choose([x, x / 2, 0.0, -0.0, 0, int(x), np.float32(x)])


def check_neighbours(name):
    """After a plan for one call comes a call that differs in one choice, or in none."""
    plans = []

    @settings(
        max_examples=100, derandomize=True, database=None, deadline=None,
        suppress_health_check=list(HealthCheck), phases=[Phase.generate],
        report_multiple_bugs=False,
    )  # fmt: skip
    @given(st.randoms(use_true_random=True), st.sets(st.sampled_from([2, 3, 5, 7]), max_size=2))
    def run(random, ones):
        def call_for(choices):
            maker = Maker(choices, ones)
            return OPS[name](maker.tensor, maker.number)

        share = random.choice([0, 0.1, 0.5])
        choices = [random.randrange(420) if random.random() < share else 0 for _ in range(80)]
        counter = iter(choices)
        call_for(counter)
        used = len(choices) - len(list(counter))
        _plans.forget()
        warm(call_for(choices))
        plans.append(check(call_for(choices)))
        for _ in range(4):
            neighbour = choices.copy()
            neighbour[random.randrange(used)] = random.randrange(420)
            check(call_for(neighbour))

    with listening():
        run()
    return sum(plans) / len(plans)


@pytest.mark.long
@pytest.mark.parametrize("name", OPS)
def test_calls_that_differ_never_share_a_wrong_plan(compiler, name):
    assert compiler(check_neighbours, name) > 0.4  # The share that got a plan. Copies get none.


def check_with_a_blind_key(name, attribute):
    blind = property(lambda _: torch.float32) if attribute == "dtype" else lambda _: 0
    describe = _plans.describe

    def describe_blindly(*arguments):
        with mock.patch.object(torch.Tensor, attribute, blind):
            return describe(*arguments)

    with mock.patch.object(_plans, "describe", describe_blindly):
        check_neighbours(name)


@pytest.mark.parametrize("attribute", ["dtype", "stride", "data_ptr"])
def test_the_comparison_catches_a_key_that_holds_too_little(compiler, attribute):
    with pytest.raises(AssertionError):
        compiler(check_with_a_blind_key, "vidcom2_select", attribute)


def check_pixels_at_each_offset():
    buffer = torch.empty(64, dtype=BYTE)
    with listening():
        for base in range(4):
            storage = torch.from_numpy(buffer.numpy()[base:])
            for offset in range(17):
                frames = storage[offset : offset + 12].view(1, 2, 2, 3)
                assert check(warm(bound(ref2va.normalize_pixels, frames)))


def test_a_launcher_may_branch_on_an_address_and_a_storage_offset(compiler):
    compiler(check_pixels_at_each_offset)

from types import SimpleNamespace

import pytest
import torch

from tokensieve.step_cache import KANDINSKY6_PRO_RATIOS, VelocityCache


def denoise(transformer, steps, tag):
    """As vllm-omni's loop does, but with one buffer for every step's velocities."""
    guided, used = (torch.zeros(3), torch.zeros(2)), []
    for step in steps:
        cache = transformer._k6_step_cache
        if cache.should_skip(step):
            assert cache.last_uncond is cache.last_cond
            video, audio = cache.last_cond
            used.append((int(video[0]), int(audio[0])))
        else:
            guided[0].fill_(step), guided[1].fill_(tag)
            cache.store(guided, guided)
            used.append((step, tag))
            guided[0].fill_(-1)
    return used


@pytest.mark.filterwarnings("ignore:a request ran")
@pytest.mark.parametrize("rule", ["magcache", "vllm-omni"])
@pytest.mark.parametrize(("first", "second"), [(50, 0), (1, 0), (50, 10), (4, 10)])
def test_one_object_serves_request_after_request(rule, first, second):
    reused, fresh = SimpleNamespace(), SimpleNamespace()
    for transformer in (reused, fresh):
        VelocityCache(KANDINSKY6_PRO_RATIOS, num_steps=50, rule=rule).attach(transformer)
    denoise(reused, range(first), tag=1)
    used = denoise(reused, range(second, 50), tag=2)
    assert used == denoise(fresh, range(second, 50), tag=2)

    skipped = reused._k6_step_cache.skipped_steps()
    computed = [step for step in range(second, 50) if step not in skipped]
    assert used == [(max(s for s in computed if s <= step), 2) for step in range(second, 50)]
    assert len(skipped) > 25


def test_vllm_omnis_rule_reads_1_past_the_end_of_the_table():
    cache = VelocityCache([1, 2], num_steps=5, threshold=0, rule="vllm-omni")
    cache.should_skip(0), cache.store("cond", "uncond")
    assert [cache.should_skip(step) for step in range(1, 5)] == [False, True, True, True]
    assert (cache.last_cond, cache.last_uncond) == ("cond", "uncond")
    cache.reset()
    assert (cache.last_cond, cache.last_uncond, cache.skipped_steps()) == (None, None, [])


def test_a_request_of_another_length_names_num_steps():
    VelocityCache(KANDINSKY6_PRO_RATIOS, num_steps=20).attach(transformer := SimpleNamespace())
    denoise(transformer, range(10), tag=1)
    with pytest.warns(UserWarning, match="ran 10 steps, and its step cache has num_steps=20"):
        denoise(transformer, range(20), tag=1)
    with pytest.raises(ValueError, match="got 20: the step cache has num_steps=20"):
        denoise(transformer, range(21), tag=1)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'magcache' or 'vllm-omni', got 'tea'"):
        VelocityCache([1], num_steps=5, rule="tea")
    with pytest.raises(ValueError, match="step_index must be from 0 to 4, got 5"):
        VelocityCache([1], num_steps=5).should_skip(5)

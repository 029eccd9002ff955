"""The noise cache: what it saves, its bound, and what it keeps for CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import assert_same
from tokensieve import ref2va
from tokensieve.perf.suites.ref2va import moments, statistics
from tokensieve.ref2va import _noise

CPU = torch.device("cpu")


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(_noise, "CACHE", _noise.DeviceCache(1000))
    return _noise.CACHE


@pytest.fixture
def draws(monkeypatch):
    """The number of values in each `randn`."""
    sizes, randn = [], torch.randn

    def counted(*arguments, **options):
        sizes.append((result := randn(*arguments, **options)).numel())
        return result

    monkeypatch.setattr(torch, "randn", counted)
    return sizes


def noise(*sizes, seed=0):
    return _noise.noise([(size,) for size in sizes], torch.float32, seed, CPU)


def test_a_warm_call_draws_nothing(cache, draws):
    inputs = moments((1, 2, 2), (1, 2, 4))
    ref2va.set_noise_cache_limit()
    draws.clear()
    for _ in range(2):
        ref2va.visual_anchor(inputs, *statistics("latents"))
        assert (draws, cache.nbytes) == ([96, 192, 96, 192], 4 * (96 + 2 * 192))


def test_it_drops_what_was_used_longest_ago(cache, draws):
    for size in (100, 101, 100, 102, 100, 101):
        noise(size)
        assert cache.nbytes <= 1000
    assert draws == [100, 101, 102, 101]
    ref2va.set_noise_cache_limit(0)
    assert cache.nbytes == 0


def test_noise_over_the_limit_is_not_kept_and_displaces_nothing(cache, draws):
    for size in (100, 300, 100, 300):
        noise(size)
    assert draws == [100, 300, 300]


def test_a_chain_is_right_whichever_of_its_links_are_cached(cache):
    generator = torch.Generator().manual_seed(0)
    expected = [torch.randn(size, generator=generator) for size in (20, 300, 30, 40)]
    noise(20, seed=1), noise(20, 30), noise(20, 300, 30)
    for _ in range(2):
        assert_same(noise(20, 300, 30, 40), expected)


def test_what_a_graph_reads_is_never_dropped(cache, monkeypatch):
    (before,) = noise(100)
    with monkeypatch.context() as capture:
        capture.setattr(_noise, "_is_capturing", lambda _: True)
        noise(100)
        with pytest.raises(RuntimeError, match="make the same call before the capture"):
            noise(101)
    noise(120), noise(200)
    ref2va.set_noise_cache_limit(0)
    assert noise(100)[0] is before
    assert cache.nbytes == 400


def test_statistics_from_the_host_are_uploaded_once(cache):
    first, again, other = (
        _noise.on_device(torch.tensor([1.0, x]), torch.device("meta")) for x in (2, 2, 3)
    )
    assert (first is again, first is other, first.is_meta) == (True, False, True)


def test_threads_share_it(cache):
    sizes = [60 + i % 7 for i in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda size: noise(size)[0], sizes))
    generator = torch.Generator()
    assert_same(results, [torch.randn(n, generator=generator.manual_seed(0)) for n in sizes])
    assert cache.nbytes == sum(x.nbytes for x in cache._entries.values()) <= 1000


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="max_bytes must be at least 0"):
        ref2va.set_noise_cache_limit(-1)

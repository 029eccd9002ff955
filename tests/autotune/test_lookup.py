import pytest
import torch

from tokensieve.autotune import Gpu, Tunable, bucket

SMALL, LARGE = Gpu("small", 4, 65_536), Gpu("large", 132, 232_448)


def test_buckets():
    assert [bucket(n) for n in (0, 1, 2, 3, 128, 129)] == [1, 1, 2, 4, 128, 256]


def test_the_heuristic_runs_once_per_gpu_dtype_and_bucket():
    seen = []

    @Tunable
    def config(gpu, dtype, size):
        seen.append((gpu.name, dtype, size))
        return {"BLOCK": size}

    assert {config(SMALL, torch.half, n)["BLOCK"] for n in range(100, 201)} == {128, 256}
    config(LARGE, torch.half, 100)
    config(SMALL, torch.float, 100)
    assert seen == [
        ("small", torch.half, 128),
        ("small", torch.half, 256),
        ("large", torch.half, 128),
        ("small", torch.float, 128),
    ]


def test_a_launcher_cannot_change_a_config_and_an_override_ends():
    config = Tunable(lambda gpu, dtype: {"BLOCK": 8, "num_warps": 4})
    with pytest.raises(TypeError):
        config(SMALL, torch.half)["BLOCK"] = 1
    with config.override(BLOCK=2):
        assert config(SMALL, torch.half) == {"BLOCK": 2, "num_warps": 4}
    assert config(SMALL, torch.half)["BLOCK"] == 8

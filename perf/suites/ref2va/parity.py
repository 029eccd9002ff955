"""Judge Ref2VA's steps. Pixels and audio rows must be exact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokensieve import ref2va
from tokensieve._ops import Backend
from tokensieve.perf.harness.parity import ParityError, require_equal, require_form
from tokensieve.reference import ref2va as reference

TOLERANCE = 1e-5
TIPPED_SHARE, ENOUGH_FOR_A_SHARE = 1e-3, 100_000


def verify_pixels(frames: Tensor, backend: Backend) -> str:
    """Against the 256 values of each colour on a CPU, where a division is a true one."""
    every_byte = torch.arange(256, dtype=torch.uint8).view(1, 1, 256, 1).expand(-1, -1, -1, 3)
    tables = reference.normalize_pixels(every_byte, ref2va.IMAGENET_MEAN, ref2va.IMAGENET_STD)
    tables = tables.view(3, 256).to(frames.device)
    expected = torch.stack([tables[c][frames[..., c].int()] for c in range(3)])[None]
    actual = ref2va.normalize_pixels(frames, backend=backend)
    if backend == "reference" and not frames.is_cpu:  # There PyTorch multiplies by the inverse.
        actual = expected.where((actual - expected).abs() <= TOLERANCE, actual)
    require_equal("pixels", actual, expected)
    return f"{frames.numel():,} values exact"


def verify_audio(latents: Sequence[Tensor], mean: Tensor, std: Tensor, *, backend: Backend) -> str:
    actual = ref2va.audio_anchor(latents, mean, std, backend=backend)
    require_equal("audio anchor", actual, reference.audio_anchor(latents, mean, std))
    return f"{len(actual):,} rows exact"


def verify_visual(
    moments: Sequence[Tensor],
    mean: Tensor,
    std: Tensor,
    *,
    backend: Backend,
    patch_size: Sequence[int] = (1, 2, 2),
    clean_time: float = 0.999,
    seed: int = 42,
) -> str:
    """A rounding to float16 may tip only where the oracle is within float32's error of a tie.

    The noise is drawn here, as the model's recipe has it, so the cache is checked too.
    """
    one, t = (
        torch.Generator().manual_seed(seed),
        float(torch.tensor(clean_time, dtype=torch.float32)),
    )
    bounds = []
    for each in moments:
        shape, anew = (1, len(mean), *each.shape[2:]), torch.Generator().manual_seed(seed)
        epsilon = torch.randn(shape, generator=anew, dtype=each.dtype).to(each.device)
        noise = torch.randn(shape, generator=one).to(each.device)
        z, (centre, log_variance) = (
            reference.sample(each.double(), epsilon),
            each.double().chunk(2, 1),
        )
        ulps_of_exp = 4 + log_variance.clamp(*reference.LOG_VARIANCE_RANGE).abs() / 2
        error = torch.finfo(torch.float32).eps * (z.abs() + ulps_of_exp * (z - centre).abs())
        ends = (
            reference.normalize(x.half().double(), mean, std) for x in (z - error, z, z + error)
        )
        bounds.append([reference.patchify(t * x + (1 - t) * noise, patch_size) for x in ends])
    low, oracle, high = map(torch.cat, zip(*bounds, strict=True))

    actual = ref2va.visual_anchor(
        moments, mean, std, patch_size=patch_size, clean_time=clean_time, seed=seed, backend=backend
    )
    require_form("anchor", actual, low.shape, torch.float32)
    nearest = actual.double().clamp(low, high).where(~actual.isnan(), low)
    if wrong := int(_differs(actual, nearest).sum()):
        raise ParityError(f"anchor: {wrong} of {actual.numel()} values are off")
    tipped = int(_differs(actual, oracle).sum())
    if actual.numel() >= ENOUGH_FOR_A_SHARE and tipped > TIPPED_SHARE * actual.numel():
        raise ParityError(f"anchor: {tipped} of {actual.numel()} roundings are tipped")
    return f"{len(actual):,} rows, with {tipped} roundings tipped"


def require_anchor(actual: Tensor, expected: Tensor, mean: Tensor, std: Tensor) -> int:
    """Against another implementation: 0.1% of values, or one, may be a float16 ulp away.

    Returns how many are.
    """
    require_form("anchor", actual, expected.shape, torch.float32)
    mean, std = (x.double().repeat_interleave(expected.shape[1] // len(x)) for x in (mean, std))
    latent = (expected * std + mean).abs() * 1.01  # Generously, as the blend has moved it.
    ulp = 2 ** (latent.clamp(min=2**-14).log2().floor() - 10)
    error, tipped = (actual - expected.double()).abs(), _differs(actual, expected)
    if (tipped & ~(error <= TOLERANCE + ulp / std)).any():
        raise ParityError(f"anchor: off by up to {error.max():.1e}, which is over a float16 ulp")
    if tipped.sum() > max(TIPPED_SHARE * tipped.numel(), 1):
        raise ParityError(f"anchor: {int(tipped.sum())} of {tipped.numel()} roundings are tipped")
    return int(tipped.sum())


def _differs(actual: Tensor, expected: Tensor) -> Tensor:
    """By over 10⁻⁵, or above 10 by a relative 10⁻⁶. A NaN or an infinity must be matched."""
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    allowed = TOLERANCE * (expected.abs().nan_to_num(0, 0) / 10).clamp(min=1)
    return ~(same | ((actual - expected.double()).abs() <= allowed))

"""`sweep` runs one request with several step caches, to show what each one gains and costs."""

import functools
import inspect
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers.utils.logging import tqdm
from torch import Tensor, nn

from tokensieve.integrations.diffusers._calls import attachment, pipelines
from tokensieve.integrations.diffusers._models import fit
from tokensieve.integrations.diffusers._models.families import Family, family_of
from tokensieve.integrations.diffusers._sweep.results import Run, Sweep
from tokensieve.step_cache import FirstBlockCache, MagCache, Schedule, TeaCache
from tokensieve.step_cache._presets import FEWEST_STEPS

Cache = FirstBlockCache | MagCache | Schedule | TeaCache
Outputs = dict[str, Tensor]

WARM_UP_STEPS = FEWEST_STEPS + 1  # A cache must get to skip, or its kernels are not compiled.
# Each output has the first of these names that the pipeline's result holds.
VISUAL = {"images": "image", "frames": "video", "videos": "video", "latents": "latents"}
AUDIO = "audio", "audios", "audio_latents"


def sweep(
    pipeline: Any, caches: Iterable[Cache] | Mapping[str, Cache] | None = None, /, **call: Any
) -> Sweep:
    """Run one request with no cache and then with each cache, and compare the results.

    Every run starts from the same noise. Each cache also gets a rival, which is the same request
    with no cache and only as many steps as that cache computed. If one of those runs fails, it
    is left out with a warning. Afterwards the pipeline has the cache that it had before.

    Args:
        pipeline: A classic or a modular diffusers pipeline.
        caches: The caches to try. If this is a dict, its keys name them in the results. The
            default is three settings of `FirstBlockCache` and a widening schedule.
        call: The arguments of your request, as you would give them to the pipeline.

    Returns:
        The results. They print as a table, `plot(path)` draws PSNR against time, and
        `fastest(psnr)` returns the fastest cached run that reaches that PSNR.

    Example:
        >>> results = sweep(pipeline, prompt="A rabbit.")  # doctest: +SKIP
    """
    if isinstance(pipeline, nn.Module) or not hasattr(pipeline, "scheduler"):
        raise TypeError(f"pipeline must be a diffusers pipeline, got {type(pipeline).__name__}")
    named = _named(_good_caches() if caches is None else caches)
    with ExitStack() as stack:
        families = {}
        for model in pipelines.transformers_of(pipeline):
            if earlier := attachment.detach(model):
                stack.callback(attachment.attach, model, earlier.family, earlier.cache)
            stack.callback(attachment.detach, model)
            families[model] = family_of(model, earlier.family if earlier else None)
        for _, cache in named:
            for model, family in families.items():
                fit.require_fit(model, family, cache, pipeline)
        bar = stack.enter_context(tqdm(total=1 + len(named), desc="sweep", unit="cache"))
        request = _Request(pipeline, families, call, stack)
        uncached, runs = request.measure("no cache", None), []
        bar.update()
        for name, cache in named:
            if run := _attempt(name, request.measure, name, cache):
                rival: Run | None = uncached
                if run.steps < uncached.steps:
                    rival = _attempt(f"the rival of {name}", request.rival, run.steps)
                runs.append(replace(run, rival=rival))
            bar.update()
    return Sweep(uncached, tuple(runs))


def _good_caches() -> list[Cache]:
    first_block = functools.partial(FirstBlockCache, min_steps=FEWEST_STEPS)
    widening = Schedule.widening(3, growth=0.25)
    return [first_block(threshold=0.1), first_block(), first_block(max_skip_steps=4), widening]


def _attempt(name: str, run: Callable[..., Run], *arguments: Any) -> Run | None:
    """A sweep can take hours, so one failure must not cost the other runs."""
    try:
        return run(*arguments)
    except Exception as error:
        warnings.warn(f"the sweep leaves out {name}, which raised {error!r}", stacklevel=3)
        return None


def _named(caches: Any) -> list[tuple[str, Cache]]:
    if not isinstance(caches, Iterable):
        raise TypeError(f"caches must be a list or a dict of step caches, got {caches!r}")
    pairs = caches.items() if isinstance(caches, Mapping) else [(x, x) for x in caches]
    for _, cache in pairs:
        if not isinstance(cache, Cache):
            raise TypeError(
                "each of caches must be a FirstBlockCache, MagCache, Schedule or TeaCache, "
                f"got {type(cache).__name__}"
            )
    if not pairs:
        raise ValueError("caches must not be empty")
    return [(str(name), cache) for name, cache in pairs]


class _Request:
    """This runs the user's request again and again. The first measurement is the reference."""

    def __init__(
        self, pipeline: Any, families: dict[Any, Family], call: dict[str, Any], cleanup: ExitStack
    ) -> None:
        self._pipeline, self._families, self._cleanup = pipeline, families, cleanup
        # The outputs are found by name, so the result must not be a tuple or a single entry.
        self._call = {k: v for k, v in call.items() if k not in ("return_dict", "output")}
        parameters = inspect.signature(pipeline).parameters
        if call.get("generator") is None and ("generator" in parameters or "state" in parameters):
            self._call["generator"] = torch.Generator().set_state(torch.get_rng_state())
        self._reference: Outputs = {}
        self._warm: set[type] = set()
        self._asked_for: dict[int, int] = {}
        """For each number of steps that has run, the `num_inference_steps` that gave it."""
        self._rivals: dict[int, Run] = {}
        """The runs with no cache, by their `num_inference_steps`."""

    def measure(self, name: str, cache: Cache | None, steps: int | None = None) -> Run:
        for model, family in self._families.items():
            if cache is None:
                attachment.detach(model)
            else:
                attached = attachment.attach(model, family, cache)
                self._cleanup.callback(attached.rejoin_graph)
        if type(cache) not in self._warm:  # One-time costs, such as compiling, stay off the clock.
            self._warm.add(type(cache))
            few = math.ceil(WARM_UP_STEPS / (self._call.get("strength") or 1))
            # A pipeline may refuse so few steps. Any other error comes again in the timed run.
            with warnings.catch_warnings(action="ignore"), suppress(Exception):
                self._run(min(few, self._call.get("num_inference_steps") or few))
        result, seconds = self._run(steps)
        outputs = _outputs(result)
        self._reference = self._reference or outputs
        psnr = {key: _psnr(outputs[key], exact) for key, exact in self._reference.items()}
        computed = pipelines.steps_that_run(self._pipeline) - (_skipped(cache) if cache else 0)
        return Run(name, cache, math.floor(computed + 0.5), seconds, psnr)

    def rival(self, steps: int) -> Run:
        """Find the run with no cache and `steps` steps, or the next larger number that can be had.

        `strength`, second-order solvers and MiniMax-H3 all run another number of steps than
        `num_inference_steps`. So this estimates that argument from earlier runs, and corrects it.
        """
        most, nearest = max(self._asked_for), min(self._asked_for, key=lambda n: abs(n - steps))
        change = int((steps - nearest) * self._asked_for[most] / most)
        asked = max(self._asked_for[nearest] + change, 1)
        while self._uncached(asked).steps < steps:
            asked += 1
        while asked > 1 and self._uncached(asked).steps > steps <= self._uncached(asked - 1).steps:
            asked -= 1
        return self._uncached(asked)

    def _uncached(self, steps: int) -> Run:
        if steps not in self._rivals:
            self._rivals[steps] = self.measure("fewer steps", None, steps)
        return self._rivals[steps]

    def _run(self, steps: int | None) -> tuple[Any, float]:
        call = _fresh(self._call)
        if steps is not None:
            call["num_inference_steps"] = steps
            for key in ("sigmas", "timesteps"):  # A schedule of the user's own is thinned evenly.
                if (own := call.get(key)) is not None:
                    count = call["num_inference_steps"] = min(steps, len(own))
                    call[key] = [own[i * len(own) // count] for i in range(count)]
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices):
            start = _now()
            result = self._pipeline(**call)
            seconds = _now() - start
        scheduler = self._pipeline.scheduler
        in_schedule = math.ceil(len(scheduler.timesteps) / getattr(scheduler, "order", 1))
        asked = call.get("num_inference_steps") or in_schedule
        self._asked_for[pipelines.steps_that_run(self._pipeline)] = asked
        return result, seconds


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def _fresh(value: Any) -> Any:
    """Copy what a run may use up or change: generators, tensors, and the containers around them."""
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if type(value) is dict:
        return {key: _fresh(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_fresh, value))
    return value.clone() if isinstance(value, Tensor) else value


def _skipped(cache: Cache) -> float:
    """Count the skipped steps. One on which only some branches skipped counts in part."""
    calls = Counter(row.step for row in cache.report())
    return sum(1 / calls[row.step] for row in cache.report() if row.skipped)


def _outputs(result: Any) -> Outputs:
    """Return the picture or video of a pipeline's result, and its audio if it has any."""
    visual, audio = (
        next((name for name in names if getattr(result, name, None) is not None), None)
        for names in (VISUAL, AUDIO)
    )
    names = {"video" if audio else VISUAL.get(str(visual)): visual, "audio": audio}
    outputs = {str(key): _as_tensor(getattr(result, name)) for key, name in names.items() if name}
    if not outputs:
        raise ValueError(
            f"the pipeline's result, a {type(result).__name__}, has none of the outputs "
            f"{', '.join([*VISUAL, *AUDIO])}"
        )
    return outputs


def _as_tensor(output: Any) -> Tensor:
    """Flatten tensors, arrays, PIL images and nested lists of them into one CPU tensor."""
    if isinstance(output, list | tuple):
        return torch.cat([_as_tensor(entry) for entry in output])
    return (
        output.cpu() if isinstance(output, Tensor) else torch.tensor(np.array(output))
    ).flatten()


def _psnr(output: Tensor, exact: Tensor) -> float:
    """The peak is 255 for 8-bit pixels, 1 for values in [0, 1], and otherwise the exact range."""
    low, high = map(float, exact.aminmax())
    peak = 255 if exact.dtype == torch.uint8 else 1 if low >= 0 and high <= 1 else high - low
    parts = zip(output.split(2**22), exact.split(2**22), strict=True)  # A video can be gigabytes.
    error = torch.stack([(a.double() - b).square().sum() for a, b in parts]).sum() / len(exact)
    return float(10 * (peak**2 / error).log10())

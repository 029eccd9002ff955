"""Answer one question with and without pruning, and report what that saved."""

from dataclasses import replace
from typing import Any

from PIL import Image

from tokensieve._console import CommandError, say, show
from tokensieve.evaluation import request
from tokensieve.evaluation.media.video import Clip
from tokensieve.evaluation.request import Request
from tokensieve.evaluation.vlm import VisionLanguageModel
from tokensieve.integrations.transformers import PrunedInputs
from tokensieve.integrations.transformers._options import Settings
from tokensieve.perf.harness.check import kernels_on

MAX_NEW_TOKENS = 128


def compare(
    vlm: VisionLanguageModel,
    media: Clip | Image.Image,
    question: str,
    settings: Settings,
    to_time: Settings,
) -> PrunedInputs:
    """Print the two answers with their times, and return the pruned inputs.

    `to_time` is `settings` itself, unless those run in Triton's interpreter, whose time says
    nothing about a real run.
    """
    try:
        plain, timed, ours = _answers(vlm, vlm.process(media, question), settings, to_time)
    except (TypeError, ValueError) as error:  # The model or the method cannot take this input.
        raise CommandError(str(error)) from error
    _report(vlm, plain, timed, ours, isinstance(media, Clip))
    return ours.pruned


def _answers(
    vlm: VisionLanguageModel, inputs: dict[str, Any], settings: Settings, to_time: Settings
) -> tuple[Request, Request, Request]:
    """Return the unpruned request, the pruned one to time, and the pruned one to show."""
    model, skipping, unpruned = vlm.model, settings.skipping, Settings.checked(use_cache=True)
    settings.require_fit(model)
    on_gpu = vlm.device.type == "cuda"
    skips = skipping.option is not None
    # A GPU loads and compiles kernels for each request. A CPU only has to touch the weights.
    say("Warming up on another input of the same size")
    for each in (unpruned, to_time) if on_gpu else (to_time,):
        request.warm_up(model, inputs, each)
    if to_time.for_timing(model).skipping.always_runs:
        say("Both requests attend to all the encoder's windows in one call, unlike transformers")
    say("Answering without pruning")
    plain = request.answer(model, inputs, unpruned, MAX_NEW_TOKENS)
    shared = None if skips else plain
    by = "the Triton kernels" if on_gpu else "PyTorch code that is tuned for CPUs"
    say(f"Pruning with {'the reference' if skipping.backend == 'reference' else by}")
    timed = request.answer(model, inputs, to_time, MAX_NEW_TOKENS, shared)
    if to_time is settings:
        return plain, timed, timed
    say("Pruning with the Triton kernels, which are not timed in the interpreter")
    if skips:
        say("The encoder's attention alone stays on the CPU path: it would take hours to interpret")
        settings = replace(settings, skipping=skipping._replace(attention_backend="auto"))
    with kernels_on(vlm.device):
        return plain, timed, request.answer(model, inputs, settings, MAX_NEW_TOKENS, shared)


def _report(
    vlm: VisionLanguageModel, plain: Request, timed: Request, ours: Request, is_video: bool
) -> None:
    def times(name: str) -> str:
        return " -> ".join(f"{getattr(x, name) * 1e3:,.0f} ms" for x in (plain, timed))

    def text(x: Request) -> str:
        is_cut = len(x.ids) == MAX_NEW_TOKENS
        return vlm.decode(x.ids) + (f" [cut at {MAX_NEW_TOKENS} tokens]" if is_cut else "")

    (mask,), kept = ours.pruned.masks, ours.pruned.kept
    counts = " ".join(map(str, mask.sum(1).tolist()))
    show(f"{'Video' if is_video else 'Image'} tokens:  {mask.numel():,} -> {int(mask.sum()):,}")
    if is_video:
        show(f"Kept by frame: {counts}")
    elif len(mask) > 1:
        show(f"Kept by tile:  {counts} (global view last)")
    show(f"Prompt tokens: {kept.numel():,} -> {int(kept.sum()):,}")
    computed = f"{ours.pruned.computed:.0%} of the patches computed, over all blocks"
    show(f"Encoder:       {times('encoding')} ({computed})")
    show(f"Prefill:       {times('prefill')} (language model only, on {vlm.device})")
    gain = plain.first_token / timed.first_token
    show(f"First token:   {times('first_token')} ({gain:.2f}x as fast, encoder included)")
    spans = (f"{x.answering * 1e3:,.0f} ms for {len(x.ids)} tokens" for x in (plain, timed))
    show(f"Answering:     {' -> '.join(spans)} (prefill included)")
    show(f"Unpruned:      {text(plain)}")
    show(f"Answer:        {text(ours)}")

"""Prune a photo or video, have a model answer a question about it, and time the first token."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tokensieve import _ops, patch_reuse
from tokensieve.cli import _common
from tokensieve.cli._common import CommandError, say, show
from tokensieve.integrations.transformers import _methods, draw_mask
from tokensieve.integrations.transformers._options import Settings
from tokensieve.perf.harness.check import kernels_on

if TYPE_CHECKING:
    from tokensieve.cli._requests import Request
    from tokensieve.cli._vlm import VisionLanguageModel

DEFAULT_Q, DEFAULT_REUSE = 0.75, 0.08
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
EXTRA_MODULES = ("av", "num2words", "PIL", "pillow_heif", "torchvision", "transformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IMAGE|VIDEO")
    add("--ask", required=True, metavar="QUESTION", help="what to ask about it")
    add(
        "--method",
        choices=(*_methods.NAMES, "none"),
        default="vidcom2",
        help="how tokens are chosen; evs takes only a video, pixelprune takes only a photo, and "
        "none is for --reuse alone (default: %(default)s)",
    )
    budget = parser.add_mutually_exclusive_group().add_argument
    budget("-q", type=float, help=f"the fraction of tokens to prune (default: {DEFAULT_Q})")
    budget("--keep", type=int, metavar="N", help="or the number of tokens to keep")
    add(
        "--reuse",
        type=float,
        nargs="?",
        const=DEFAULT_REUSE,
        metavar="THRESHOLD",
        help="encode only the patches of a video that changed by more than this (%(const)s)",
    )
    add(
        "--reuse-tolerance",
        type=float,
        metavar="TOLERANCE",
        help="also encode a patch whose attention output moved by more than this share of its norm "
        f"(default: {patch_reuse.TOLERANCE})",
    )
    add("--threshold", type=float, help="the difference that pixelprune ignores (default: 0)")
    add("--frames", type=int, default=8, metavar="N", help="frames of a video (default: 8)")
    add(
        "--backend",
        choices=["auto", "triton", "reference"],
        default="auto",
        help="auto is triton on a GPU; with none, triton runs in the interpreter",
    )
    add("--picture", type=Path, metavar="FILE", help="draw what was pruned and reused")
    add("--model", default=DEFAULT_MODEL, help="a name or folder (default: %(default)s)")
    keep_short_model(parser)


def keep_short_model(parser: argparse.ArgumentParser) -> None:
    """Scripts may shorten --model to --m, which argparse would find ambiguous beside --method."""
    parser.add_argument("--m", dest="model", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    _validate(arguments)
    settings = _settings(arguments, arguments.backend)
    from tokensieve.cli import _picture
    from tokensieve.cli.media import photo, video

    if arguments.picture:
        _picture.image_format(arguments.picture)
    media = photo.read(arguments.input) or video.read(arguments.input, arguments.frames)
    clip = media if isinstance(media, video.Clip) else None
    _require_work(arguments, is_video=clip is not None)
    if isinstance(media, video.Clip):
        say(f"Decoded {media.seconds:.1f} s of video, frames taken: {len(media.frames)}")
    else:
        say(f"Decoded a photo, pixels taken: {media.width}x{media.height}")

    device = _common.best_device()
    if _ops.uses_triton(device, arguments.backend):
        _common.prepare_triton(device)
    say(f"Loading {arguments.model}")
    from tokensieve.cli import _vlm  # It imports Triton, so Triton's mode must be set first.

    vlm = _vlm.VisionLanguageModel(arguments.model, device, _vlm.usual_dtype(device))
    try:
        inputs = _inputs(vlm, media, arguments.ask, is_video=clip is not None)
        plain, timed, ours = _answers(vlm, inputs, settings, arguments)
    except (TypeError, ValueError) as error:  # The model or the method cannot take this input.
        raise CommandError(str(error)) from error

    _report(plain, timed, ours, is_video=clip is not None, device=device)
    if arguments.picture:
        labels = clip and [f"{time:.1f} s" for time in clip.times]
        sheet = draw_mask(ours.pruned, clip.frames if clip else media, labels=labels)
        _picture.save(sheet, arguments.picture)
        show(f"Picture:       {arguments.picture}")
    return 0


def _settings(arguments: argparse.Namespace, backend: str) -> Settings:
    names = "q", "keep", "reuse", "reuse_tolerance", "threshold"
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    method = None if arguments.method == "none" else arguments.method
    if method in _methods.BUDGETED and arguments.keep is None:
        options.setdefault("q", DEFAULT_Q)
    try:
        settings = Settings.checked(method, backend=backend, use_cache=True, **options)
        settings.skipping.require_normalised()
    except ValueError as error:
        raise about_an_option(error) from error
    return settings


def about_an_option(error: ValueError) -> CommandError:
    """Reword an error of `Settings`, whose message starts with the name of a keyword."""
    keyword, _, complaint = str(error).partition(" ")
    return CommandError(f"--{keyword.replace('_', '-')} {complaint}")


def _require_work(arguments: argparse.Namespace, is_video: bool) -> None:
    """Refuse options that would do nothing to this kind of input."""
    method, path, reuses = arguments.method, arguments.input, arguments.reuse is not None
    if not is_video and method in ("evs", "none"):
        name = "evs" if method == "evs" else "--reuse"
        raise CommandError(f"{name} compares a video's frames, and {path} is a photo")
    if is_video and method == "pixelprune" and not reuses:
        raise CommandError(f"pixelprune takes a photo, and {path} is a video: try --reuse")


def _inputs(
    vlm: "VisionLanguageModel", media: Any, question: str, is_video: bool
) -> dict[str, Any]:
    from tokensieve.cli._requests import MAX_NEW_TOKENS

    if is_video and not vlm.takes_video:
        raise CommandError(f"{vlm.name} takes no video")
    if token := vlm.reserved_in(question):
        raise CommandError(f"--ask must not contain {token}, which the model reserves")
    inputs = vlm.process(media, question)
    tokens = inputs["input_ids"].shape[1]
    room = vlm.config.get_text_config().max_position_embeddings - MAX_NEW_TOKENS
    if tokens > room:
        remedy = "lower --frames" if is_video else "shorten --ask"
        raise CommandError(
            f"the prompt needs {tokens:,} tokens and the model takes {room:,}: {remedy}"
        )
    return inputs


def _answers(
    vlm: "VisionLanguageModel",
    inputs: dict[str, Any],
    settings: Settings,
    arguments: argparse.Namespace,
) -> tuple["Request", "Request", "Request"]:
    """Return the unpruned request, the pruned one to time, and the pruned one to show.

    The last two differ only in Triton's interpreter, whose time says nothing about a real run.
    """
    from tokensieve.cli._requests import answer
    from tokensieve.perf.quality.measuring import for_warming_up

    settings.require_fit(vlm.model)
    on_gpu, backend = vlm.device.type == "cuda", arguments.backend
    interpreted = backend == "triton" and not on_gpu
    skips = settings.skipping.reuse is not None or settings.skipping.pixelprune is not None
    unpruned = Settings.checked(use_cache=True)
    to_time = _settings(arguments, "auto") if interpreted else settings
    # A GPU loads and compiles kernels for each request. A CPU only has to touch the weights.
    say("Warming up on another input of the same size")
    for each in (unpruned, to_time) if on_gpu else (to_time,):
        answer(vlm, for_warming_up(inputs), each, most_tokens=2)
    if to_time.for_timing(vlm.model).skipping.always_runs:
        say("Both requests attend to all the encoder's windows in one call, unlike transformers")
    say("Answering without pruning")
    plain = answer(vlm, inputs, unpruned)
    shared = None if skips else plain
    by = "the Triton kernels" if on_gpu else "PyTorch code that is tuned for CPUs"
    say(f"Pruning with {'the reference' if backend == 'reference' else by}")
    timed = answer(vlm, inputs, to_time, shared)
    if not interpreted:
        return plain, timed, timed
    say("Pruning with the Triton kernels, which are not timed in the interpreter")
    if skips:
        say("The encoder's attention alone stays on the CPU path: it would take hours to interpret")
        settings = replace(settings, skipping=settings.skipping._replace(attention_backend="auto"))
    with kernels_on(vlm.device):
        return plain, timed, answer(vlm, inputs, settings, shared)


def _report(
    plain: "Request", timed: "Request", ours: "Request", is_video: bool, device: torch.device
) -> None:
    def times(name: str) -> str:
        return " -> ".join(f"{getattr(request, name) * 1e3:,.0f} ms" for request in (plain, timed))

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
    show(f"Prefill:       {times('prefill')} (language model only, on {device})")
    gain = plain.first_token / timed.first_token
    show(f"First token:   {times('first_token')} ({gain:.2f}x as fast, encoder included)")
    spans = (f"{x.answering * 1e3:,.0f} ms for {x.tokens} tokens" for x in (plain, timed))
    show(f"Answering:     {' -> '.join(spans)} (prefill included)")
    show(f"Unpruned:      {plain.text}")
    show(f"Answer:        {ours.text}")


def _validate(arguments: argparse.Namespace) -> None:
    method, has_budget = arguments.method, (arguments.q, arguments.keep) != (None, None)
    if has_budget and method not in _methods.BUDGETED:
        raise CommandError(f"--method {method} takes no -q or --keep")
    if method == "none" and arguments.reuse is None:
        raise CommandError("--method none needs --reuse, or there is nothing to skip")
    if arguments.reuse_tolerance is not None and arguments.reuse is None:
        raise CommandError("--reuse-tolerance needs --reuse")
    if method != "pixelprune" and arguments.threshold is not None:
        raise CommandError("--threshold is for --method pixelprune; --reuse takes its own")
    if arguments.q is not None and not 0 <= arguments.q < 1:
        raise CommandError(f"-q must be a fraction in [0, 1), got {arguments.q:g}")
    if arguments.keep is not None and arguments.keep < 1:
        raise CommandError(f"--keep must be at least 1, got {arguments.keep}")
    if arguments.frames < 1:
        raise CommandError(f"--frames must be at least 1, got {arguments.frames}")
    if not arguments.ask.strip():
        raise CommandError("--ask must not be empty")
    if arguments.ask.encode(errors="replace").decode() != arguments.ask:
        raise CommandError("--ask is not valid UTF-8")
    _common.require_extra("prune", EXTRA_MODULES)
    _common.require_writable(arguments.picture)
    if arguments.picture and arguments.picture.resolve() == arguments.input.resolve():
        raise CommandError(f"--picture would overwrite the input, {arguments.input}")

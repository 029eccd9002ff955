"""Prune a photo or video, have a model answer a question about it, and time the first token."""

import argparse
from pathlib import Path

from tokensieve import _ops, patch_merge, patch_reuse
from tokensieve._console import CommandError, say, show
from tokensieve.cli import _common
from tokensieve.integrations.transformers import _methods, draw_mask
from tokensieve.integrations.transformers._options import Settings

DEFAULT_Q = 0.75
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
        "none is for --reuse or --merge alone (default: %(default)s)",
    )
    budget = parser.add_mutually_exclusive_group().add_argument
    budget("-q", type=float, help=f"the fraction of tokens to prune (default: {DEFAULT_Q})")
    budget("--keep", type=int, metavar="N", help="or the number of tokens to keep")
    add(
        "--reuse",
        type=float,
        nargs="?",
        const=patch_reuse.THRESHOLD,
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
    add(
        "--merge",
        type=float,
        nargs="?",
        const=patch_merge.SHARE,
        metavar="SHARE",
        help="merge alike patches in the encoder, until this share of them is gone (%(const)s)",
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


def run(arguments: argparse.Namespace) -> int:
    _validate(arguments)
    settings = _settings(arguments, arguments.backend)
    from tokensieve.evaluation.media import photo, picture, video

    if arguments.picture:
        picture.image_format(arguments.picture)
    media = photo.read(arguments.input) or video.preview(arguments.input, arguments.frames)
    _require_work(arguments, is_video=isinstance(media, video.Clip))

    device = _common.best_device()
    if _ops.uses_triton(device, arguments.backend):
        _common.prepare_triton(device)
    say(f"Loading {arguments.model}")
    # These import Triton, so Triton's mode must be set first.
    from tokensieve.evaluation.comparison import MAX_NEW_TOKENS, compare
    from tokensieve.evaluation.vlm import VisionLanguageModel, long_enough, usual_dtype

    vlm = VisionLanguageModel(arguments.model, device, usual_dtype(device))
    vlm.require_askable(media, arguments.ask, MAX_NEW_TOKENS)
    if isinstance(media, video.Clip):
        media = video.read(arguments.input, arguments.frames)
        say(f"Decoded {media.seconds:.1f} s of video, frames taken: {len(media.frames)}")
    else:
        say(f"Decoded a photo of {media.width}x{media.height} pixels")
    is_interpreted = arguments.backend == "triton" and device.type != "cuda"
    to_time = _settings(arguments, "auto") if is_interpreted else settings
    pruned = compare(vlm, media, arguments.ask, settings, to_time)
    if arguments.picture:
        clip = long_enough(media, vlm.processor) if isinstance(media, video.Clip) else None
        labels = clip and [f"{time:.1f} s" for time in clip.times]
        sheet = draw_mask(pruned, clip.frames if clip else media, labels=labels)
        picture.save(sheet, arguments.picture)
        show(f"Picture:       {arguments.picture}")
    return 0


def _settings(arguments: argparse.Namespace, backend: str) -> Settings:
    names = "q", "keep", "reuse", "reuse_tolerance", "merge", "threshold"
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
    merges = arguments.merge is not None
    if not is_video and (method == "evs" or (method == "none" and not merges)):
        name = "evs" if method == "evs" else "--reuse"
        raise CommandError(f"{name} compares a video's frames, and {path} is a photo")
    if is_video and method == "pixelprune" and not (reuses or merges):
        raise CommandError(f"pixelprune takes a photo, and {path} is a video: try --reuse")


def _validate(arguments: argparse.Namespace) -> None:
    method, has_budget = arguments.method, (arguments.q, arguments.keep) != (None, None)
    if has_budget and method not in _methods.BUDGETED:
        raise CommandError(f"--method {method} takes no -q or --keep")
    if method == "none" and arguments.reuse is None and arguments.merge is None:
        raise CommandError("--method none needs --reuse or --merge, or there is nothing to skip")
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

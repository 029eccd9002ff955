"""The options of `prune_inputs`, checked before the vision encoder has run."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from tokensieve import _pixels, _validate, patch_reuse
from tokensieve.integrations.transformers import _checks, _methods
from tokensieve.integrations.transformers._encoder import run as encoder_run
from tokensieve.integrations.transformers._encoder.patch_cache import PatchCache
from tokensieve.integrations.transformers._encoder.skipping import Skipping
from tokensieve.integrations.transformers._families import registry
from tokensieve.integrations.transformers._generation.pruned_cache import FEATURES
from tokensieve.integrations.transformers._generation.record import checksums
from tokensieve.integrations.transformers._methods import own
from tokensieve.integrations.transformers._methods.base import Method, within_budget
from tokensieve.integrations.transformers._methods.budget import Budget
from tokensieve.integrations.transformers._methods.item import Choice, Chooser, Item
from tokensieve.integrations.transformers._result.assembly import EncoderRun, Prompts
from tokensieve.integrations.transformers._result.pruned_inputs import PrunedInputs

# The options that are not a method's own, with their defaults.
_SHARED = {
    "reuse": None,
    "reuse_tolerance": None,
    "patch_cache": None,
    "merge": None,
    "keep_last": False,
    "positions": "kept",
    "question": None,
    "use_cache": None,
    "backend": "auto",
}

_DEFAULT = "enable_pruning(model)"
_NEXT_TO_NOTHING = 0.95  # From this share of computed patches on, the default says what would help.

# Each of these options can skip something only in some requests.
_WHY_IDLE = {
    _DEFAULT: "with no options, it skips only what repeats an earlier frame or picture. For a "
    "photo or a moving camera, pass merge=0.875 or lower the resolution, though both can lose "
    "small details. For a stream of pictures, pass a patch_cache to generate",
    "reuse": "it compares a picture with an earlier one of its size, and this request has none. "
    "Pass a patch_cache for a stream of pictures, or try merge=0.875",
    "merge": "it leaves whole any picture that is full of print, and pixelprune takes its place on "
    "images",
    "evs": "it compares the frames of a video, and this request has no video of several frames. "
    "For images, try method='vidcom2' or method='cdpruner'",
    "pixelprune": "it works on images, and this request has only video. For video, try reuse=0.08",
}


@dataclass(frozen=True)
class Settings:
    choose: Chooser
    skipping: Skipping
    compact: bool
    questions: list[list[int]] | None
    use_cache: bool | None
    unwarned: set[str]
    """The options in `_WHY_IDLE` that the caller named, and that have not yet been idle."""
    has_relevance: bool
    is_default: bool = False

    @classmethod
    def checked(
        cls,
        /,
        method: str | Callable[..., Any] | None = None,
        q: float | None = None,
        keep: int | None = None,
        **options: Any,
    ) -> "Settings":
        """Take the keywords of `prune_inputs`."""
        shared = {name: options.pop(name, default) for name, default in _SHARED.items()}
        backend = shared["backend"]
        _validate.backend_name(backend)
        keep_last = _validate.flag("keep_last", shared["keep_last"])
        reuse, use_cache = shared["reuse"], shared["use_cache"]
        reuse = None if reuse is None else _pixels.checked_threshold(reuse, "reuse")
        patch_cache = shared["patch_cache"]
        use_cache = None if use_cache is None else _validate.flag("use_cache", use_cache)
        if shared["positions"] not in ("kept", "compact"):
            raise ValueError(f"positions must be 'kept' or 'compact', got {shared['positions']!r}")

        chosen: Method | None = None
        choose: Chooser = _unpredicted if method == "pixelprune" else _whole
        threshold = None
        has_budget = q is not None or keep is not None
        if callable(method):
            chosen = own.Own(backend, method, options, has_budget)
            choose = partial(_without_budget, chosen, keep_last)
        elif method is None or method == "pixelprune":
            threshold = _pixelprune_threshold(method, has_budget, options)
        else:
            chosen, has_budget = _built_in(method, backend, options), True
        if chosen is not None and has_budget:
            choose = partial(within_budget, chosen, Budget.checked(q, keep), keep_last)

        questions = None if shared["question"] is None else _checks.questions(shared["question"])
        if questions is not None and not (chosen and chosen.reads_text()):
            raise TypeError(
                "question is only for cdpruner, or for a method with a `text` parameter"
            )
        skipping = Skipping(reuse, threshold, keep_last and threshold is not None, backend)
        if (tolerance := shared["reuse_tolerance"]) is not None:
            if reuse is None and patch_cache is None:
                raise TypeError("reuse_tolerance needs reuse, such as reuse=0.08")
            tolerance = _pixels.checked_tolerance(tolerance, "reuse_tolerance")
            skipping = skipping._replace(reuse_tolerance=tolerance)
        if shared["merge"] is not None:
            shared["merge"] = _validate.fraction("merge", shared["merge"]) or None
            skipping = skipping._replace(merge=shared["merge"])
        named = {name for name in _WHY_IDLE if name == method or shared.get(name) is not None}
        if "merge" in named:  # Reuse then gives way wherever it has nothing to skip.
            named.discard("reuse")
        compact = shared["positions"] == "compact"
        has_relevance = method == "cdpruner" and options.get("relevance") is not None
        settings = cls(choose, skipping, compact, questions, use_cache, named, has_relevance)
        return settings.with_cache(patch_cache)

    @classmethod
    def or_default(cls, /, **options: Any) -> "Settings":
        """Take the keywords of `enable_pruning`, which reuses if nothing else is chosen."""
        if options.keys() & {"method", "reuse", "merge"}:
            return cls.checked(**options)
        settings = cls.checked(reuse=patch_reuse.THRESHOLD, **options)
        return replace(settings, unwarned={_DEFAULT}, is_default=True)

    def require_fit(self, model: Any) -> None:
        """Refuse a model that cannot be pruned with these settings."""
        family, name = registry.family_of(model), model.config.model_type
        if self.compact and family.position_axes > 1:
            raise ValueError(
                f"positions must be 'kept' for {name}, got 'compact'. Its positions have three "
                "axes, for time, height and width, so the kept tokens have no order to renumber"
            )
        if self.skipping.pixelprune is not None and family.why_no_pixelprune:
            raise TypeError(
                f"pixelprune takes SmolVLM2, Idefics3, and Qwen2-VL to Qwen3.5. It refuses {name} "
                f"because {family.why_no_pixelprune}"
            )

    def for_timing(self, model: Any) -> "Settings":
        """Return settings whose times can be compared, whether or not they skip patches.

        transformers attends to each of an encoder's windows in a call of its own, and we attend to
        all in one. That gain is not one of skipping, so every timed request gets it.
        """
        always_runs = registry.family_of(model).has_windows
        return replace(self, skipping=self.skipping._replace(always_runs=always_runs))

    def with_cache(self, patch_cache: object) -> "Settings":
        """Return the settings for one request of a stream. A `PatchCache` turns on reuse."""
        if patch_cache is None:
            return self
        if not isinstance(patch_cache, PatchCache):
            raise TypeError(f"patch_cache must be a PatchCache, got {type(patch_cache).__name__}")
        reuse = patch_reuse.THRESHOLD if self.skipping.reuse is None else self.skipping.reuse
        return replace(self, skipping=self.skipping._replace(reuse=reuse, patch_cache=patch_cache))

    def for_a_later_turn(self) -> "Settings":
        if self.has_relevance:
            raise ValueError(
                "relevance describes the first turn's media, so a later turn cannot have its own. "
                "Prune the whole conversation instead"
            )
        return self

    def run(self, model: Any, inputs: Mapping[str, Any]) -> PrunedInputs:
        """Prune a user's request, and say once if an option can skip nothing in it."""
        if self.is_default and inputs.get(FEATURES):  # The encoder has already run.
            return Settings.checked().run(model, inputs)
        prompts = self.encode(model, inputs)
        for name in sorted(self.unwarned):
            if prompts.items and not any(self._serves(name, item) for item in prompts.items):
                self.unwarned.discard(name)
                what = "next to nothing" if name == _DEFAULT else "nothing"
                warnings.warn(f"{name} skipped {what}: {_WHY_IDLE[name]}", stacklevel=4)
        pruned = self.prune(prompts)
        pruned._pixels = (checksums(inputs),)
        # A later turn is pruned in the same way. It gets a patch cache only from its caller.
        pruned._settings = replace(self, skipping=self.skipping._replace(patch_cache=None))
        return pruned

    def _serves(self, option: str, item: Item) -> bool:
        skipping, computed = self.skipping, item.computed
        if option == _DEFAULT:
            is_shorter = computed is not None and bool(computed.mean() < _NEXT_TO_NOTHING)
            return is_shorter or skipping.patch_cache is not None
        if option in ("reuse", "merge"):
            return not skipping.drops(item.layout) and computed is not None
        return item.has_later_frames if option == "evs" else not item.is_video

    def encode(
        self, model: Any, inputs: Mapping[str, Any], run: EncoderRun | None = None
    ) -> Prompts:
        """Run the vision encoder, or take an earlier run that had the same media and `skipping`."""
        self.require_fit(model)
        return encoder_run.encode(model, inputs, self.skipping, self.questions, run)

    def prune(self, prompts: Prompts) -> PrunedInputs:
        choices = self.choose(prompts.items)
        features = [choice.features for choice in choices]
        pruned = prompts.keep(prompts.kept_by(choices), features=features, compact=self.compact)
        if self.use_cache is not None:
            pruned["use_cache"] = self.use_cache
        return pruned


def _built_in(name: object, backend: Any, options: Mapping[str, Any]) -> Method:
    if not isinstance(name, str) or name not in _methods.BUDGETED:
        names = ", ".join(map(repr, _methods.NAMES))
        raise ValueError(f"method must be None, {names} or a callable, got {name!r}")
    kind = _methods.BUDGETED[name]
    _require_known(name, options, [each.name for each in fields(kind)[1:]])
    return kind(backend, **options)


def _pixelprune_threshold(
    method: object, has_budget: bool, options: Mapping[str, Any]
) -> float | None:
    """Check the two choices that take no budget: PixelPrune, and no method at all."""
    if method is None:
        if has_budget:
            raise TypeError("q and keep need a method, such as method='vidcom2'")
        _require_known("pruning with no method", options, [])
        return None
    if has_budget:
        raise TypeError("pixelprune takes no q or keep, since the picture decides how many stay")
    _require_known("pixelprune", options, ["threshold"])
    return _pixels.checked_threshold(options.get("threshold", 0))


def _require_known(method: str, options: Collection[str], known: Sequence[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        allowed = ", ".join([*known, *_SHARED])
        raise TypeError(f"{method} has no option {unknown[0]!r}. Its options: {allowed}")


def _whole(items: Sequence[Item]) -> list[Choice]:
    return [item.whole() for item in items]


def _unpredicted(items: Sequence[Item]) -> list[Choice]:
    """Keep every token but those that PixelPrune dropped before the encoder."""

    def choice(item: Item) -> Choice:
        if item.is_video or item.computed is None:
            return item.whole()
        side = item.computed.shape[1] // item.layout.grids[0][0]
        return Choice(item.computed[:, ::side, ::side].flatten(1) > 0)

    return list(map(choice, items))


def _without_budget(method: own.Own, keep_last: bool, items: Sequence[Item]) -> list[Choice]:
    choices = method.run(items, [None] * len(items))
    if keep_last:
        for choice in choices:
            choice.mask[:, -1] = True
    return choices

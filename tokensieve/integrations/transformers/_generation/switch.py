"""Stand in for a model's `generate`, to prune its inputs and to go on from pruned caches."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tokensieve.integrations._modules import StandIn, unwrapped
from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._encoder import run as encoder_run
from tokensieve.integrations.transformers._families import registry
from tokensieve.integrations.transformers._families.parts import core_of, generator_of
from tokensieve.integrations.transformers._generation import pruned_cache
from tokensieve.integrations.transformers._generation.pruned_cache import (
    CACHES,
    FEATURES,
    length_of,
)
from tokensieve.integrations.transformers._generation.record import Record
from tokensieve.integrations.transformers._generation.whole_prompt import WholePrompt
from tokensieve.integrations.transformers._options import Settings
from tokensieve.integrations.transformers._result.assembly import counted
from tokensieve.integrations.transformers._result.pruned_inputs import PrunedInputs

_SETTINGS = "_tokensieve_settings"
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def enable_pruning(model: nn.Module, /, **options: Any) -> None:
    """Make `model.generate` prune every prompt that has images or videos.

    `generate` takes the processor's output as usual, and returns the caller's own prompt followed
    by the answer. So it also works inside a `pipeline` or an evaluation harness. Calling this again
    replaces the options.

    With none of `method`, `reuse` and `merge`, it turns on patch reuse, which drops no token. The
    first time that this can skip next to nothing, as on a photo, a warning says what would help.

    Args:
        model: A model that can `generate`, as `AutoModelForImageTextToText` loads it.
        options: The keywords of `prune_inputs`, except that `patch_cache` goes to `generate`.

    Example::

        enable_pruning(model)
        answer = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
    """
    if options.get("patch_cache") is not None:
        raise TypeError("pass patch_cache to generate, so that the model holds nobody's pictures")
    settings = replace(Settings.or_default(**options), use_cache=None)  # Each call has its own.
    settings.require_fit(model)
    serve(model)
    vars(generator_of(model))[_SETTINGS] = settings


def disable_pruning(model: nn.Module) -> None:
    """Undo `enable_pruning`. Caches that hold a pruned prompt can still be used."""
    vars(generator_of(unwrapped("model", model))).pop(_SETTINGS, None)


def serve(model: nn.Module) -> None:
    """Make the model read pruned prompts and their caches rightly. It changes no other call."""
    pruned_cache.watch(core_of(model))
    inner = generator_of(model)
    if not isinstance(own := vars(inner).get("generate"), StandIn):
        inner.generate = StandIn(inner, partial(_generate, own), own)


@torch.no_grad()
def _generate(own: Callable[..., Any] | None, model: Any, /, *arguments: Any, **named: Any) -> Any:
    """`own` is the model's own attribute `generate`, if it had one besides its class's method."""
    from transformers import GenerationMixin

    plain = own or partial(type(model).generate, model)
    names = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
    patch_cache = named.pop("patch_cache", None)
    call = _Call(model, dict(zip(names, arguments, strict=False), **named), patch_cache)
    if patch_cache is not None and call.settings is None:
        raise TypeError("generate takes a patch_cache only after enable_pruning")
    if (ids := call.given.pop("inputs", None)) is not None:
        call.given["input_ids"] = ids
    shown, has_positions = call.given.get("input_ids"), call.given.get("position_ids") is not None
    if shown is None and not has_positions and pruned_cache.held_by(call.cache) is not None:
        raise ValueError("generate cannot go on from a cache of a pruned prompt without input_ids")
    if shown is None or (record := call.rewrite()) is None:
        output = plain(*arguments, **named)
        if call.settings is not None and (call.setting("num_beams") or 1) == 1:
            cache = pruned_cache.cache_in(output if isinstance(output, Mapping) else call.given)
            pruned_cache.note_text(cache, getattr(output, "sequences", output))
        return output
    return call.run(plain, shown, record)


@dataclass
class _Call:
    """One call of `generate`, with its arguments by name."""

    model: Any
    given: dict[str, Any]
    patch_cache: object

    @property
    def settings(self) -> Settings | None:
        settings: Settings | None = vars(self.model).get(_SETTINGS)
        return settings

    @property
    def cache(self) -> Any:
        return pruned_cache.cache_in(self.given)

    def setting(self, name: str) -> Any:
        """Return a generation setting from where `generate` would take it, or None."""
        configs = self.given.get("generation_config"), self.model.generation_config
        found = [self.given.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in found if value is not None), None)

    def rewrite(self) -> Record | None:
        """Turn the arguments into those of a pruned prompt, or return None if none is involved."""
        given, held = self.given, pruned_cache.held_by(self.cache)
        encoders = registry.family_of(self.model).encoders.values()
        has_pixels = any(given.get(names[0]) is not None for names in encoders)
        if (positions := given.get("position_ids")) is not None and not has_pixels:
            if (record := pruned_cache.attached_to(positions)) is not None:
                pruned_cache.require_start(record, self.cache)
            elif pruned_cache.is_encoded(given) and not length_of(self.cache):
                record = Record.unlabelled(given | {"attention_mask": self._attended()})
            return record
        if held is not None:
            tokens = given["input_ids"], self._attended()
            return self._continued(*pruned_cache.resume(self.model, self.cache, held, *tokens))
        if self.settings is None or not (has_pixels or given.get(FEATURES)):
            return None
        if length_of(self.cache):
            read = pruned_cache.text_held(self.cache, given["input_ids"])
            if read:
                return self._continued(self._of_text(read), read)
            pruned_cache.cut(self.cache, 0)
        pruned = self._pruned(self.settings, {"attention_mask": self._attended()})
        self.given = self._for_generate() | dict(pruned)
        return pruned._record

    def run(self, plain: Callable[..., Any], shown: Tensor, record: Record) -> Any:
        """Generate from the rewritten arguments, for a caller who passed the ids `shown`."""
        self._require_servable()
        given, cache = self.given, self.cache
        given["position_ids"] = given["position_ids"][...]  # The record goes no further.
        if self.setting("use_cache") is False and cache is not None:
            given["use_cache"] = True  # It would read the whole prompt again beside the cache.
        elif self.setting("use_cache") is False:
            self._keep_the_mask()
        times = max(self.setting("num_beams") or 1, self.setting("num_return_sequences") or 1)
        held, rows = pruned_cache.attached_to(cache), len(shown) * times
        # `generate` repeats all its inputs but a cache, which may have an earlier turn's beams.
        if length_of(cache) and (before := (held and held.rows) or len(shown)) != rows:
            cache.reorder_cache(torch.arange(rows, device=shown.device) * before // rows)
            pruned_cache.attach(cache, held and held._replace(rows=rows))
        record = record._replace(rows=rows)

        if given.get(FEATURES) and (read := length_of(cache)):
            # `generate` shares the features out by counting placeholders, even those already read.
            ids = given["input_ids"] = given["input_ids"].clone()
            ids[:, :read] = _checks.padding_id(self.model)

        prompt = WholePrompt(shown, given["input_ids"].shape[1])
        try:
            is_same = shown.equal(given["input_ids"].to(shown))
            output = plain(**given | ({} if is_same else prompt.arguments(given, self.setting)))
        finally:  # A turn that is interrupted has written to the caller's cache too.
            if length_of(cache) >= record.length:
                pruned_cache.attach(cache, record)
        sequences = prompt.restored(getattr(output, "sequences", output))
        if (self.setting("num_beams") or 1) == 1:  # Otherwise the cache's rows are other beams.
            record = record._replace(answer=sequences[:, shown.shape[1] :].clone())
        pruned_cache.attach(cache, record)
        if isinstance(output, Tensor):
            return sequences
        pruned_cache.attach(pruned_cache.cache_in(output), record)
        output.sequences = sequences
        return output

    def _of_text(self, read: int) -> Record:
        """Describe a cache that was filled without pruning, by the first turns of a chat."""
        ids, attended = self.given["input_ids"][:, :read], self._attended()[:, :read]
        family = registry.family_of(self.model)
        if read >= self.given["input_ids"].shape[1] or _checks.media_in(self.model, ids):
            raise ValueError(
                "with pruning, generate cannot go on from a cache that was filled without it, "
                "unless that holds only text. Give it the whole conversation and no cache"
            )
        positions = counted(attended)
        positions = positions.expand(4, -1, -1) if family.position_axes > 1 else positions
        tokens = {"input_ids": ids, "attention_mask": attended.long(), "position_ids": positions}
        return Record(
            ids, attended, tokens | dict.fromkeys(family.per_token, torch.zeros_like(ids))
        )

    def _continued(self, held: Record, start: int) -> Record:
        """Go on from a cache that holds the ids before `start`. Only later media are encoded."""
        given, features = self.given, dict[str, Any]()
        rest = {"input_ids": given["input_ids"], "attention_mask": self._attended()}
        rest |= {x: given[x] for x in _TOKEN_TYPES if given.get(x) is not None}
        rest = {name: x[:, start:] for name, x in rest.items()}
        if not _checks.media_in(self.model, rest["input_ids"]):
            record = held.followed_by(rest["input_ids"], rest["attention_mask"])
        else:
            _checks.one_conversation(len(held.ids))
            if not registry.takes_later_media(self.model):
                raise ValueError(
                    "on this transformers, this model misreads an image that follows a cache. "
                    "Upgrade transformers, or give generate the whole conversation and no cache"
                )
            rest = encoder_run.with_latest_media(self.model, self._for_the_prompt() | rest)
            pruned = self._pruned((self.settings or Settings.checked()).for_a_later_turn(), rest)
            record, features = held.joined(pruned._record), pruned._features_after(held.length)
        record.require_pixels(given)
        tokens, window = record.tokens, _checks.sliding_window(self.model)
        _checks.within_window(window, tokens["position_ids"], tokens["attention_mask"])
        pruned_cache.cut(self.cache, min(held.length, record.length - 1))  # Now nothing is refused.
        self.given = self._for_generate() | dict(tokens) | features
        return record

    def _pruned(self, settings: Settings, changes: dict[str, Any]) -> PrunedInputs:
        self._require_servable()
        return settings.with_cache(self.patch_cache).run(
            self.model, self._for_the_prompt() | changes
        )

    def _for_the_prompt(self) -> dict[str, Any]:
        """Return all the arguments but those that only `generate` understands."""
        return {x: y for x, y in self.given.items() if not x.startswith((*CACHES, "negative_"))}

    def _for_generate(self) -> dict[str, Any]:
        """Return the arguments that pruning leaves as they are."""
        read = registry.family_of(self.model).inputs_read()
        return {name: value for name, value in self.given.items() if name not in read}

    def _attended(self) -> Tensor:
        special = self.setting("pad_token_id"), self.setting("eos_token_id")
        return _checks.ids_and_mask("inputs", self.given, *special)[1]

    def _require_servable(self) -> None:
        """These start again from the ids, and would lose the features and the positions."""
        if self.setting("cache_implementation") == "paged":
            raise ValueError("a pruned prompt cannot use cache_implementation='paged'")
        if self.setting("token_healing"):
            raise ValueError("a pruned prompt cannot use token_healing")
        assists = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
        if self.given.get("inputs_embeds") is not None and any(
            self.setting(x) is not None for x in assists
        ):
            raise ValueError("on this transformers, a pruned prompt cannot use assisted decoding")

    def _keep_the_mask(self) -> None:
        """Add one token of padding, if `generate` would otherwise discard a mask of all ones.

        With no mask and no cache, a model takes each gap in plain positions for the start of
        another sequence.
        """
        given, attended = self.given, self._attended()
        if given["position_ids"].ndim == 2 and attended.all():
            for name in given.keys() & {"position_ids", "token_type_ids"}:
                given[name] = pad(given[name], (1, 0))
            if given.get("inputs_embeds") is not None:
                given["inputs_embeds"] = pad(given["inputs_embeds"], (0, 0, 1, 0))
            filler = _checks.padding_id(self.model)
            given["input_ids"] = pad(given["input_ids"], (1, 0), value=filler)
            given["attention_mask"] = pad(attended.long(), (1, 0))

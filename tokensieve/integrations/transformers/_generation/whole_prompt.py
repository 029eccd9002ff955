"""Show the caller of `generate` their own prompt, while the model reads the pruned one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# These attributes of transformers' logits processors and stopping criteria count the prompt.
_LENGTHS = (
    "max_length",
    "min_length",
    "prompt_length_to_skip",
    "regulation_start",
    "begin_index",
)
# These settings make a processor that reads the prompt. Each has a value that turns it off.
_READERS = {
    "encoder_repetition_penalty": ("EncoderRepetitionPenaltyLogitsProcessor", 1.0),
    "repetition_penalty": ("RepetitionPenaltyLogitsProcessor", 1.0),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", 0),
    "encoder_no_repeat_ngram_size": ("EncoderNoRepeatNGramLogitsProcessor", 0),
    "prefix_allowed_tokens_fn": ("PrefixConstrainedLogitsProcessor", None),
}


@dataclass
class WholePrompt:
    """This puts the caller's own prompt in place of the pruned one, wherever they see ids."""

    ids: Tensor
    pruned_length: int

    @property
    def removed(self) -> int:
        return self.ids.shape[1] - self.pruned_length

    def restored(self, sequences: Tensor) -> Tensor:
        """Restore `[B·n, L]` sequences, in which each prompt has n beams or samples."""
        prompts = self.ids.to(sequences).repeat_interleave(len(sequences) // len(self.ids), 0)
        return torch.cat([prompts, sequences[:, self.pruned_length :]], 1)

    def arguments(self, given: dict[str, Any], setting: Callable[[str], Any]) -> dict[str, Any]:
        """Return new values for the arguments of `generate` that see the ids or count them.

        `setting` looks up a generation setting as `generate` would.
        """
        found = self._processors(list(given.get("logits_processor") or ()), setting)
        if given.get("streamer") is not None:
            found["streamer"] = _Streamer(given["streamer"], self)
        if criteria := given.get("stopping_criteria"):
            found["stopping_criteria"] = type(criteria)(map(self._adapted, criteria))
        for limit in ("max", "min"):
            length = setting(f"{limit}_length")
            if length and setting(f"{limit}_new_tokens") is None:
                found[f"{limit}_length"] = max(length - self.removed, 0)
        return found

    def _processors(self, given: list[Any], setting: Callable[[str], Any]) -> dict[str, Any]:
        """Make the processors that read the prompt ourselves, so that they can see all of it."""
        import transformers

        found, readers = dict[str, Any](), {}
        for name, (kind_name, when_off) in _READERS.items():
            kind, value = getattr(transformers, kind_name), setting(name)
            if value is not None and value != when_off:
                found[name] = when_off
                more: list[Any] = [self.ids] if name.startswith("encoder_") else []
                more += [setting("num_beams") or 1] if name.startswith("prefix_") else []
                readers[kind] = kind(value, *more)
            # As in `generate`, a processor of the caller's replaces the default of its type.
            readers |= {type(x): x for x in given if type(x) is kind}
        others = [self._adapted(x) for x in given if x not in readers.values()]
        if processors := [*(_Callback(x, self) for x in readers.values()), *others]:
            found["logits_processor"] = transformers.LogitsProcessorList(processors)
        return found

    def _adapted(self, callback: Any) -> Any:
        """Adapt a logits processor or a stopping criterion to the pruned prompt.

        The rest of transformers' own read only the length or the end of the ids. They must keep
        their type, since each replaces the default of that type, so their lengths are shortened.
        """
        if not type(callback).__module__.startswith("transformers.") or _is_reader(callback):
            return _Callback(callback, self)
        lengths = {name: x for name in _LENGTHS if (x := getattr(callback, name, None))}
        if lengths:
            callback = copy.copy(callback)
            vars(callback).update({name: max(x - self.removed, 0) for name, x in lengths.items()})
        return callback


def _is_reader(callback: Any) -> bool:
    return any(type(callback).__name__ == name for name, _ in _READERS.values())


@dataclass
class _Callback:
    """A logits processor or a stopping criterion that sees the whole prompt."""

    callback: Any
    prompt: WholePrompt

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        return self.callback(self.prompt.restored(input_ids), scores)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.callback, name)  # `generate` looks for an `eos_token_id` here.


@dataclass
class _Streamer:
    """A streamer that gets the whole prompt, which is the first thing that `generate` puts."""

    streamer: Any
    prompt: WholePrompt | None

    def put(self, ids: Tensor) -> None:
        prompt, self.prompt = self.prompt, None
        self.streamer.put(ids if prompt is None else prompt.restored(ids))

    def end(self) -> None:
        self.streamer.end()

"""Ask a model about one image or video under each setting, and time its first token."""

import statistics
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve.evaluation import request
from tokensieve.evaluation.quality.questions import Question
from tokensieve.evaluation.quality.settings import Setting
from tokensieve.evaluation.quality.summary import Json
from tokensieve.evaluation.request import Request
from tokensieve.integrations.transformers._options import Settings
from tokensieve.integrations.transformers._result.assembly import Prompts

Inputs = Mapping[str, Any]


class Reply(NamedTuple):
    ids: list[int]
    log_probabilities: Tensor
    """The `[tokens, V]` distribution from which each of `ids` was chosen."""


@dataclass
class Examiner:
    """It asks the questions about one medium, and keeps that medium's features between them."""

    model: Any
    decode: Callable[[list[int]], str]
    process: Callable[[str, float], Inputs]
    """It gives the processor's output for a question and a setting's `share` of the medium."""
    settings: Sequence[Setting]
    """The first must be the unpruned model."""
    _runs: dict[object, Any] = field(default_factory=dict, init=False)

    @torch.inference_mode()
    def answer(self, question: Question, most_tokens: int) -> Json:
        """Return each setting's greedy answer, and its distance from the unpruned model's."""
        process, variants, truth = cache(self.process), list[Json](), None
        for setting in self.settings:
            inputs, kept = process(question.text, setting.share), 0
            if setting.share:
                pruned = pruning_of(setting, _seed(question)).prune(self._prompts(inputs, setting))
                inputs, kept = pruned, sum(int(mask.sum()) for mask in pruned.masks)
            reply = self._reply(inputs, most_tokens)
            truth, text = truth or reply, self.decode(reply.ids)
            # KL needs the same text on both sides, so a setting that says something else is then
            # made to give the unpruned answer.
            if reply.ids != truth.ids:
                reply = self._reply(inputs, len(truth.ids), forced=truth.ids)
            found = {"kept": kept, "answer": text, "right": question.is_right(text)}
            distance = compare(truth.log_probabilities, reply.log_probabilities)
            variants.append(_named(setting) | found | distance)
        assert truth is not None
        return {
            "answer": variants[0]["answer"],
            "answer_tokens": len(truth.ids),
            "tokens": variants[0]["kept"],
            "variants": variants,
        }

    @torch.inference_mode()
    def time(self, question: Question, rounds: int, first_round: int = 0) -> Json:
        """Time each setting from the processor's output to the first token.

        In each round a setting runs right before or right after the unpruned model, and in the next
        round on the other side. A machine's drift then reaches both times of a pair, and cancels.
        Give each question another `first_round`, so that the sides also alternate between them.

        A setting that prunes after the encoder leaves the encoder's work as it is. Both sides of
        its pair therefore count one timed run of the encoder, since a second would add only noise.
        """
        process = cache(self.process)
        # A GPU compiles kernels for each setting and shape. A CPU only has to touch the weights.
        smallest = min((x for x in self.settings if x.share), key=lambda setting: setting.share)
        for setting in [smallest] if self.model.device.type == "cpu" else self.settings:
            request.warm_up(self.model, process(question.text, setting.share), pruning_of(setting))
        for share in {setting.share for setting in self.settings}:
            process(question.text, share)  # No processor may run between the two of a pair.

        def ask(place: int, lender: Request | None) -> Request:
            setting = self.settings[place]
            inputs = process(question.text, setting.share)
            return request.answer(self.model, inputs, pruning_of(setting), 1, lender)

        plain, pairs = list[float](), defaultdict[int, list[list[float]]](list)
        for number in range(first_round, first_round + rounds):
            unpruned: Request | None = None
            for turn, shares_the_encoder in self._turns():
                lender = unpruned if shares_the_encoder else None
                order = [turn[0], 0, *turn[1:]][:: -1 if number % 2 else 1]
                timed = {place: ask(place, lender) for place in order}
                unpruned = timed[0]
                plain.append(round(unpruned.first_token, 6))
                for place in turn:
                    pairs[place].append([plain[-1], round(timed[place].first_token, 6)])
        variants = [_named(self.settings[0]) | {"seconds": statistics.median(plain)}]
        for place, own in sorted(pairs.items()):
            median = statistics.median(time for _, time in own)
            variants.append(_named(self.settings[place]) | {"seconds": median, "pairs": own})
        return {"rounds": rounds, "variants": variants}

    def _turns(self) -> Iterator[tuple[list[int], bool]]:
        """Yield the indices of up to two settings that run before and after one unpruned request.

        The flag says whether their encoder does the same work as the unpruned model's. Such
        settings come last, so that the round already has a timed run of that encoder.
        """
        unpruned, *others = map(_encoder_work, self.settings)
        for is_same in (False, True):
            places = [x for x, work in enumerate(others, 1) if (work == unpruned) == is_same]
            yield from ((places[x : x + 2], is_same) for x in range(0, len(places), 2))

    def _prompts(self, inputs: Inputs, setting: Setting) -> Prompts:
        """Run the vision encoder, unless an earlier setting or question gave it the same work."""
        work = _encoder_work(setting)
        prompts = pruning_of(setting).encode(self.model, inputs, run=self._runs.get(work))
        self._runs[work] = prompts.run
        return prompts

    def _reply(self, inputs: Inputs, most_tokens: int, forced: Sequence[int] = ()) -> Reply:
        start = inputs["input_ids"].shape[1]
        output = self.model.generate(
            **{"use_cache": True, **inputs},
            max_new_tokens=most_tokens,
            do_sample=False,
            num_beams=1,
            prefix_allowed_tokens_fn=(lambda _, ids: [forced[len(ids) - start]])
            if forced
            else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits = torch.cat(output.logits).double()
        return Reply(output.sequences[0, start:].tolist(), logits.log_softmax(1))


def _named(setting: Setting) -> Json:
    return {"method": setting.method, "q": setting.q}


def _encoder_work(setting: Setting) -> object:
    """Return a key that two settings share if the vision encoder does the same for both."""
    return setting.share, pruning_of(setting).skipping


def _seed(question: Question) -> int:
    return zlib.crc32(f"{question.media.name} {question.text}".encode())


def pruning_of(setting: Setting, seed: int = 0) -> Settings:
    """Check a setting's keywords as `prune_inputs` does. Only random pruning uses `seed`."""
    options = dict(setting.options)
    if options.get("method") == "random":
        options["seed"] = seed
    return Settings.checked(**options, use_cache=True)


def compare(truth: Tensor, found: Tensor) -> dict[str, float]:
    """Return the mean KL(truth ‖ found) and top-1 agreement of `[tokens, V]` log-probabilities."""
    divergence = (truth.exp() * (truth - found)).sum(1)
    agrees = truth.argmax(1) == found.argmax(1)
    return {"kl": float(divergence.mean()), "agreement": float(agrees.double().mean())}

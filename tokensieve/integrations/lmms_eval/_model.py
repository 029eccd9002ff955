"""Answer lmms-eval's requests with a transformers model on which pruning is enabled."""

import math
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from lmms_eval.api.instance import GenerationResult, TokenCounts
from lmms_eval.api.model import lmms
from lmms_eval.protocol import ChatMessages
from lmms_eval.utils import Collator
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

from tokensieve import _validate
from tokensieve.evaluation import vlm
from tokensieve.evaluation.media import video
from tokensieve.integrations.transformers import enable_pruning
from tokensieve.integrations.transformers._options import Settings

_SAMPLING = ("temperature", "top_p", "top_k")
# Tasks also carry settings for particular models, such as `image_aspect_ratio`, which are ignored.
_GENERATION = ("max_new_tokens", "min_new_tokens", "num_beams", "repetition_penalty")
_USUAL_NEW_TOKENS = 1024


class PrunedModel(lmms):  # type: ignore[misc]
    """This is the model that `lmms-eval --model tokensieve` evaluates.

    It takes the arguments in `--model_args`, and passes any not listed here to `enable_pruning`.

    Args:
        pretrained: The name or folder of a model that `prune_inputs` takes.
        method: A method's name, `none`, or `module:function` for a method of your own.
        dtype: The dtype of the weights. By default it is the checkpoint's.
        device_map: How to spread the model over several devices. By default it is on `device`.
        attn_implementation: The attention that transformers uses, if not its default.
        num_frames: The number of frames to take from each video, evenly spaced.
        min_pixels: For the Qwens, the least size of an image or a frame.
        max_pixels: For the Qwens, the greatest size of an image or a frame.
        system_prompt: A system message, or the file that holds one.
    """

    is_simple = False

    def __init__(
        self,
        pretrained: str,
        method: str = "none",
        *,
        dtype: str = "auto",
        device_map: str | None = None,
        attn_implementation: str | None = None,
        num_frames: int = 32,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        system_prompt: str = "",
        device: str | None = None,
        batch_size: int | str = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        options["method"] = None  # Left out, it would turn on reuse, and spoil the baseline.
        # Even None is passed on, since `enable_pruning` reuses patches if it gets no option.
        named = None if method == "none" else method
        options["method"] = pkgutil.resolve_name(method) if ":" in method else named
        Settings.checked(**options)  # A mistake in them should not wait for the weights.
        self.batch_size = int(batch_size)
        self.system_prompt = self._resolve_system_prompt(system_prompt)
        self.num_frames = _validate.integer("num_frames", num_frames, 1)

        self.accelerator = Accelerator()
        self._rank, self._world_size = (
            self.accelerator.process_index,
            self.accelerator.num_processes,
        )
        self.device = (
            torch.device(device) if device and self._world_size == 1 else self.accelerator.device
        )
        limits = {"min_pixels": min_pixels, "max_pixels": max_pixels}
        limits = {name: value for name, value in limits.items() if value is not None}
        self.processor = AutoProcessor.from_pretrained(pretrained, **limits)
        self.model = AutoModelForImageTextToText.from_pretrained(
            pretrained,
            dtype=dtype,
            device_map=device_map or self.device,
            attn_implementation=attn_implementation,
        )
        enable_pruning(self.model, **options)

    def generate_until(self, requests: Sequence[Any]) -> list[Any]:
        # A request's arguments are its text, a function from a document to messages, the settings
        # of generation, and the document's number, task and split. A batch shares its settings.
        collator = Collator(
            [request.args for request in requests], lambda x: x[3], lambda x: x[2], grouping=True
        )
        results = []
        with tqdm(total=len(requests), disable=self.rank != 0, desc="Answering") as progress:
            for batch in collator.get_batched(n=self.batch_size):
                answers = self._answers(list(map(self._conversation, batch)), batch[0][2])
                for (context, _, settings, *_), answer in zip(batch, answers, strict=True):
                    self.cache_hook.add_partial("generate_until", (context, settings), answer.text)
                results += answers
                progress.update(len(batch))
        return list(collator.get_original(results))

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        raise NotImplementedError("the tokensieve model takes only tasks of type generate_until")

    generate_until_multi_round = loglikelihood

    def _conversation(self, arguments: Sequence[Any]) -> list[dict[str, Any]]:
        _, to_messages, _, number, task, split = arguments
        messages = to_messages(self.task_dict[task][split][number])
        chat = ChatMessages(messages=self._apply_system_prompt(messages, self.system_prompt))
        return list(chat.to_hf_messages())

    def _decode(self, part: dict[str, Any]) -> Any:
        """Replace a video's path in a message by its frames, and return their metadata."""
        span = part.get("video_start", 0), part.get("video_end", math.inf)
        clip = video.read(Path(part["video"]), self.num_frames, span)
        clip = vlm.long_enough(clip, self.processor)
        part["video"] = vlm.pixels_of(clip)
        return vlm.metadata_of(clip)

    def _answers(self, conversations: list[Any], settings: Mapping[str, Any]) -> list[Any]:
        parts = [part for chat in conversations for message in chat for part in message["content"]]
        processing: dict[str, Any] = {"padding": True, "padding_side": "left"}
        if videos := [self._decode(part) for part in parts if part["type"] == "video"]:
            processing |= {"video_metadata": videos, **vlm.AS_GIVEN}
        inputs = self.processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=processing,
        ).to(self.model.device, self.model.dtype)
        samples = bool(settings.get("do_sample", True) and settings.get("temperature"))
        names = (*_GENERATION, *(_SAMPLING if samples else ()))
        options = {name: settings[name] for name in names if settings.get(name) is not None}
        options = {"max_new_tokens": _USUAL_NEW_TOKENS, "do_sample": samples, **options}
        output = self.model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]

        until = settings.get("until") or []
        # lmms-eval gives every task a blank line as its default stop, which would cut long answers.
        stops = [x for x in ([until] if isinstance(until, str) else until) if x not in ("", "\n\n")]
        results = []
        for ids in output:
            text = self.processor.decode(ids, skip_special_tokens=True).strip()
            for stop in stops:
                text = text.partition(stop)[0]
            count = int((ids != self.processor.tokenizer.pad_token_id).sum())
            results.append(GenerationResult(text, TokenCounts(output_tokens=count)))
        return results

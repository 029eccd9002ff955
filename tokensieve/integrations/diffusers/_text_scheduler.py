"""This module replaces diffusers' scheduler for LLaDA 2 with one that has a fused step."""

from typing import Any

import torch
from diffusers import BlockRefinementScheduler, BlockRefinementSchedulerOutput
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from tokensieve import _validate, text_diffusion
from tokensieve._ops import Backend


class FusedBlockRefinementScheduler(BlockRefinementScheduler):  # type: ignore[misc]
    """This replaces `BlockRefinementScheduler`'s masked mode with `text_diffusion.step`.

    Use it as `pipe.scheduler = FusedBlockRefinementScheduler.from_config(pipe.scheduler.config)`.
    """

    __module__ = "tokensieve.integrations.diffusers"  # A saved pipeline imports it by this name.

    @register_to_config
    def __init__(
        self,
        block_length: int = 32,
        num_inference_steps: int = 32,
        threshold: float = 0.95,
        editing_threshold: float | None = None,
        minimal_topk: int = 1,
        backend: Backend = "auto",
    ) -> None:
        _validate.backend_name(backend)
        super().__init__(
            block_length, num_inference_steps, threshold, editing_threshold, minimal_topk
        )
        self._counts: list[int] = []

    def set_timesteps(
        self,
        num_inference_steps: int,
        device: str | torch.device | None = None,
        block_length: int | None = None,
    ) -> None:
        super().set_timesteps(num_inference_steps, device, block_length)
        length = block_length or self.config.block_length
        self._counts = self.get_num_transfer_tokens(length, num_inference_steps).tolist()

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        *,
        mask_token_id: int | None = None,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        sampling_method: str = "auto",
        threshold: float | None = None,
        editing_threshold: float | None = None,
        minimal_topk: int | None = None,
        prompt_mask: Tensor | None = None,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Take one step, with the arguments of diffusers' own scheduler.

        Like that one, it ignores `minimal_topk`. If `timestep` is an int, it needs no host sync.
        """
        if mask_token_id is None:
            raise ValueError(
                "mask_token_id must be given: for a model with no mask token, use diffusers' own "
                "BlockRefinementScheduler"
            )
        if not self._counts:
            raise RuntimeError("call set_timesteps before step")
        if sampling_method not in ("auto", "greedy", "multinomial"):
            raise ValueError(
                "sampling_method must be 'auto', 'greedy' or 'multinomial', "
                f"got {sampling_method!r}"
            )
        if editing_threshold is None:
            editing_threshold = self.config.editing_threshold
        edits = editing_threshold is not None and editing_threshold > 0
        temperature = min(temperature, 0) if sampling_method == "greedy" else temperature

        tokens = sample.clone()
        step = text_diffusion.step(
            tokens,
            model_output,
            mask_id=mask_token_id,
            seeds=_seeds(sample, generator) if temperature else sample.new_empty(len(sample)),
            step_index=0,  # The timestep starts again in each block, so each call has new seeds.
            reveal_counts=self._counts[min(int(timestep), len(self._counts) - 1)],
            threshold=self.config.threshold if threshold is None else threshold,
            temperature=temperature,
            top_k=top_k if top_k is not None and top_k > 0 else None,
            top_p=top_p if top_p is not None and top_p < 1 else None,
            edit_threshold=editing_threshold if edits else None,
            editable=None if prompt_mask is None else ~prompt_mask.expand_as(sample),
            backend=self.config.backend,
        )
        revealed = step.changed & (sample == mask_token_id)
        edited = step.changed ^ revealed
        results = tokens, revealed, edited, step.predicted, step.confidence, model_output
        return BlockRefinementSchedulerOutput(*results) if return_dict else results


def _seeds(sample: Tensor, generator: torch.Generator | None) -> Tensor:
    device = sample.device if generator is None else generator.device
    return torch.randint(2**62, (len(sample),), generator=generator, device=device).to(
        sample.device
    )

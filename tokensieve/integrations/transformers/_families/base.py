"""What a family of models must tell about a batch of prompts, and the usual answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tokensieve import _validate
from tokensieve.integrations.transformers._prompts import counted


class Layout(NamedTuple):
    """How the placeholders of one image or video divide."""

    size: int
    frames: int = 1
    is_video: bool = False
    is_patch: Tensor | None = None
    """`[size]` bool, if some are newlines or other separators, which always stay."""


@dataclass
class Family:
    """One batch of prompts, on the host."""

    core: Any
    ids: Tensor
    attended: Tensor
    inputs: Mapping[str, Any]

    encoders: ClassVar[dict[str, tuple[str, ...]]] = {"image": ("pixel_values",)}
    """For each modality, the inputs of its `get_..._features`, with the pixels first."""
    sizes: ClassVar[tuple[str, ...]] = ()
    """The inputs that the methods below read, which come to the host with the ids."""
    per_token: ClassVar[tuple[str, ...]] = ()
    """`[B, L]` inputs that are pruned with the ids."""
    oldest: ClassVar[tuple[int, int]] = (5, 17)
    takes_features_from: ClassVar[tuple[int, int]] = (5, 19)
    """In 5.18, beam search reorders the tiles in `mm_encoder_outputs`."""
    why_counts_differ: ClassVar[str] = "Was the prompt truncated?"

    def arranged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """The encoders' outputs, with one row for each placeholder of their modality, in order."""
        return outputs

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        """Its items in order."""
        raise NotImplementedError

    def in_vision(self) -> Tensor:
        """`[B, L]` bool: the placeholders and their markers."""
        return self.is_any(*self.encoders)

    def positions(self) -> Tensor:
        """`[B, L]`, or `[3, B, L]` for time, height and width."""
        return counted(self.attended)

    def is_any(self, *roles: str) -> Tensor:
        """`[B, L]` bool, for roles that the config has a `..._token_id` for."""
        wanted = [getattr(self.core.config, f"{role}_token_id") for role in roles]
        return torch.isin(self.ids, self.ids.new_tensor(wanted))

    def listed(self, name: str, layout: str) -> list[list[int]]:
        return _validate.tensor(name, self.inputs.get(name), layout).tolist()


def runs(mask: Tensor) -> list[tuple[int, int]]:
    """Where each run of true values in `[L]` starts and stops."""
    edges = torch.nn.functional.pad(mask, (1, 1)).diff().nonzero()[:, 0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def widened(mask: Tensor) -> Tensor:
    """`[B, L]` bool, with the token on either side of each run."""
    padded = torch.nn.functional.pad(mask, (1, 1))
    return padded[:, :-2] | mask | padded[:, 2:]

"""From a model and its processor's output to `Prompts`: what all the families share."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tokensieve import _validate
from tokensieve.integrations.transformers import _qwen, _smolvlm
from tokensieve.integrations.transformers._prompts import Encoded, Item, Prompts

_SUPPORTED = "SmolVLM2, Qwen2-VL, Qwen2.5-VL or Qwen3-VL"
_OLDEST = (5, 17)
# By `model_type`. Deepstack features can be passed to a model only from 5.18 on.
_FAMILIES = {
    "smolvlm": (_smolvlm, _OLDEST),
    "qwen2_vl": (_qwen, _OLDEST),
    "qwen2_5_vl": (_qwen, _OLDEST),
    "qwen3_vl": (_qwen, (5, 18)),
    "qwen3_vl_moe": (_qwen, (5, 18)),
}
_READ = (
    "input_ids",
    "attention_mask",
    "mm_token_type_ids",
    "mm_encoder_outputs",
    "second_per_grid_ts",
)
# They describe the prompt as it stands, and we cannot rewrite them.
_REFUSED = ("position_ids", "inputs_embeds", "cache", "past_key_values", "image_hidden_states")


def encode(model: Any, inputs: Mapping[str, Any]) -> Prompts:
    family, core = _family_of(model), _core_of(model)
    ids, attended = (_moved(tensor, model) for tensor in _checked(inputs))
    media = [name for names in family.ENCODERS.values() for name in names]
    others = _others(inputs, [*_READ, *media])

    encoded = {}
    for modality, names in family.ENCODERS.items():
        placeholders = ids == getattr(model.config, f"{modality}_token_id")
        if (placeholders & ~attended).any():
            raise ValueError(f"attention_mask must not hide {modality} tokens")
        output = _features(core, modality, names, inputs)
        found = Encoded(output, placeholders)
        expected, count = int(placeholders.sum()), 0 if output is None else len(found.rows)
        if count != expected:
            raise ValueError(
                f"input_ids must have one {modality} token for each of the {count:,} from "
                f"{names[0]}, got {expected:,}. {family.WHY_COUNTS_DIFFER}"
            )
        if count:
            encoded[modality] = found

    embed = model.get_input_embeddings()
    layouts, in_vision = family.layouts(core, ids, inputs)
    texts = [embed(row[is_text]) for row, is_text in zip(ids, attended & ~in_vision, strict=True)]
    items = []
    for modality, found in encoded.items():
        sizes = [frames * per_frame for frames, per_frame, _ in layouts[modality]]
        parts = found.placeholders.nonzero().split(sizes), found.rows.split(sizes)
        for (frames, _, is_video), where, tokens in zip(layouts[modality], *parts, strict=True):
            row, last_row = where[[0, -1], 0].tolist()
            if row != last_row:
                raise ValueError(f"the {modality} tokens of prompt {row} do not match its media")
            places, text = where[:, 1].view(frames, -1), texts[row].to(tokens.device)
            items.append(Item(row, places, tokens.unflatten(0, places.shape), text, is_video))

    return Prompts(
        ids=ids,
        attended=attended,
        positions=family.positions(core, ids, attended, inputs),
        items=items,
        encoded=encoded,
        pad_id=_pad_id(model, ids[~attended]),
        embed=None if _takes_features(core, family) else embed,
        others=others,
    )


def require_version(model_type: str) -> None:
    import transformers

    needed, found = _FAMILIES[model_type][1], transformers.__version__
    if _version() < needed:
        raise RuntimeError(
            f"pruning {model_type} needs transformers {needed[0]}.{needed[1]} or later, got {found}"
        )


def _version() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))


def _takes_features(core: Any, family: ModuleType) -> bool:
    if family is _smolvlm and _version() < (5, 19):  # In 5.18, beam search reorders its tiles.
        return False
    return "mm_encoder_outputs" in inspect.signature(type(core).forward).parameters


def _family_of(model: Any) -> ModuleType:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if not isinstance(model, nn.Module) or kind not in _FAMILIES or not hasattr(model, "generate"):
        raise TypeError(
            f"model must be a {_SUPPORTED} model, as AutoModelForImageTextToText loads it, "
            f"got {type(model).__name__}"
        )
    require_version(kind)
    return _FAMILIES[kind][0]


def _core_of(model: nn.Module) -> Any:
    """The part below the language head, wherever an adapter or `torch.compile` has put it."""
    cores = [part for part in model.modules() if hasattr(type(part), "get_image_features")]
    if not cores:
        import transformers

        raise RuntimeError(
            f"{type(model).__name__} in transformers {transformers.__version__} has no "
            "get_image_features, as it has in 5.17 to 5.27"
        )
    return cores[-1]


def _checked(inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The ids, and which of them are not padding."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be the processor's output, got {type(inputs).__name__}")
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if not isinstance(ids, Tensor):
        raise TypeError(
            f'inputs must hold input_ids as a tensor, from return_tensors="pt", '
            f"got {type(ids).__name__}"
        )
    _validate.indices("input_ids", ids, "[B, L]")
    if not ids.numel():
        raise ValueError(f"input_ids must not be empty, got shape {list(ids.shape)}")
    if mask is None:
        return ids, torch.ones_like(ids, dtype=torch.bool)
    if _validate.tensor("attention_mask", mask, "[B, L]").shape != ids.shape:
        raise ValueError(
            f"attention_mask must have the shape of input_ids, {list(ids.shape)}, "
            f"got {list(mask.shape)}"
        )
    return ids, mask.bool()


def _others(inputs: Mapping[str, Any], read: list[str]) -> dict[str, Any]:
    others = {name: value for name, value in inputs.items() if name not in read}
    for name, value in others.items():
        per_token = isinstance(value, Tensor) and value.shape == inputs["input_ids"].shape
        if per_token or (name in _REFUSED and value is not None):
            raise ValueError(
                f"inputs must not hold {name}, which pruning would make stale: "
                "pass the processor's output, not pruned before"
            )
    return others


def _features(core: Any, modality: str, names: tuple[str, ...], inputs: Mapping[str, Any]) -> Any:
    ready = (inputs.get("mm_encoder_outputs") or {}).get(modality)
    if inputs.get(names[0]) is None:
        return ready
    if ready is not None:
        raise ValueError(f"inputs must hold {names[0]} or its mm_encoder_outputs, got both")
    given = {name: _moved(inputs[name], core) for name in names if inputs.get(name) is not None}
    return getattr(core, f"get_{modality}_features")(**given, return_dict=True)


def _moved(tensor: Tensor, module: Any) -> Tensor:
    """Offloaded weights are on the meta device, and their hooks move the inputs themselves."""
    return tensor if module.device.type == "meta" else tensor.to(module.device)


def _pad_id(model: Any, padding: Tensor) -> int:
    """The processor's, if it shows. Any token would do but a placeholder, as it is masked."""
    if len(padding):
        return int(padding[0])
    usual = model.generation_config.pad_token_id
    return usual if usual in range(model.config.get_text_config().vocab_size) else 0

"""From a model and its processor's output to `Prompts`: what all the families share."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tokensieve.integrations.transformers import _checks, _models
from tokensieve.integrations.transformers._chat import CACHES
from tokensieve.integrations.transformers._families.base import Family, Layout
from tokensieve.integrations.transformers._features import Features
from tokensieve.integrations.transformers._inputs import FEATURES
from tokensieve.integrations.transformers._prompts import Encoded, Item, Prompts
from tokensieve.integrations.transformers._transfers import to_device, to_host

_READ = ("input_ids", "attention_mask", "mm_token_type_ids", FEATURES, "second_per_grid_ts")
# They describe the prompt as it stands, and we cannot rewrite them.
_REFUSED = ("position_ids", "inputs_embeds", "image_hidden_states", *CACHES)


def encode(model: Any, inputs: Mapping[str, Any]) -> Prompts:
    kind, core = _models.family_of(model), _models.core_of(model)
    ids, attended = _checks.ids_and_mask("inputs", inputs)
    media = [name for names in kind.encoders.values() for name in names]
    others = _others(inputs, [*_READ, *media, *kind.per_token])
    device = _device_of(model, ids)
    given = [name for name in (*kind.sizes, *kind.per_token) if inputs.get(name) is not None]
    ids, attended, *values = to_host([ids, attended, *(torch.as_tensor(inputs[x]) for x in given)])
    family = kind(core, ids, attended, {**inputs, **dict(zip(given, values, strict=True))})

    encoded = _encoded(family, inputs)
    layouts = {name: family.layouts(name, found.output) for name, found in encoded.items()}
    embed, items = model.get_input_embeddings(), []
    if encoded:
        is_text = attended & ~family.in_vision()
        texts = embed(to_device(ids[is_text], device))
        for modality, found in encoded.items():
            by_row = to_device(texts, found.features.parts[0].device).split(is_text.sum(1).tolist())
            items += list(_items(modality, found, layouts[modality], by_row))

    return Prompts(
        ids=ids,
        attended=attended,
        positions=family.positions(),
        per_token={name: family.inputs[name] for name in kind.per_token if name in given},
        items=sorted(items, key=lambda item: (item.row, int(item.places[0, 0]))),
        encoded=encoded,
        pad_id=_pad_id(model, ids[~attended]),
        window=_checks.sliding_window(model),
        device=device,
        embed=None if _models.takes_features(core, kind) else embed,
        others=others,
    )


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


def _encoded(family: Family, inputs: Mapping[str, Any]) -> dict[str, Encoded]:
    for modality in family.encoders:
        if (family.is_any(modality) & ~family.attended).any():
            raise ValueError(f"attention_mask must not hide {modality} tokens")
    outputs = {x: _output(family.core, x, names, inputs) for x, names in family.encoders.items()}
    outputs = family.arranged({name: x for name, x in outputs.items() if x is not None})
    encoded = {}
    for modality, names in family.encoders.items():
        output, placeholders = outputs.get(modality), family.is_any(modality)
        features = Features([] if output is None else output.pooler_output)
        if len(features) != placeholders.sum():
            raise ValueError(
                f"input_ids must have one {modality} token for each of the {len(features):,} from "
                f"{names[0]}, got {int(placeholders.sum()):,}. {family.why_counts_differ}"
            )
        if len(features):
            encoded[modality] = Encoded(output, features, placeholders)
    return encoded


def _output(core: Any, modality: str, names: tuple[str, ...], inputs: Mapping[str, Any]) -> Any:
    ready = (inputs.get(FEATURES) or {}).get(modality)
    if inputs.get(names[0]) is None:
        return ready
    if ready is not None:
        raise ValueError(f"inputs must hold {names[0]} or its {FEATURES}, got both")
    given = {
        name: to_device(value, _device_of(core, value)) if isinstance(value, Tensor) else value
        for name in names
        if (value := inputs.get(name)) is not None
    }
    pixels = given.pop(names[0])  # The parameter's name differs between versions.
    return getattr(core, f"get_{modality}_features")(pixels, **given, return_dict=True)


def _items(
    modality: str, found: Encoded, layouts: list[Layout], texts: tuple[Tensor, ...]
) -> Iterator[Item]:
    where, sizes = found.placeholders.nonzero(), [layout.size for layout in layouts]
    if sum(sizes) != len(where):
        raise ValueError(
            f"the sizes in inputs must describe its {len(where):,} {modality} tokens, "
            f"got {sum(sizes):,}"
        )
    for layout, index in zip(layouts, torch.arange(len(where)).split(sizes), strict=True):
        row, last_row = where[index[[0, -1]], 0].tolist()
        if row != last_row:
            raise ValueError(f"the {modality} tokens of prompt {row} do not match its media")
        patches = index if layout.is_patch is None else index[layout.is_patch]
        places = where[patches, 1].view(layout.frames, -1)
        tokens = found.features.rows(patches).unflatten(0, places.shape)
        yield Item(row, places, tokens, texts[row], layout.is_video)


def _device_of(module: Any, tensor: Tensor) -> torch.device:
    """Offloaded weights are on the meta device, and their hooks move the inputs themselves."""
    device: torch.device = module.device
    return tensor.device if device.type == "meta" else device


def _pad_id(model: Any, padding: Tensor) -> int:
    """The processor's, if it shows. Any token would do but a placeholder, as it is masked."""
    if len(padding):
        return int(padding[0])
    usual = model.generation_config.pad_token_id
    return usual if usual in range(model.config.get_text_config().vocab_size) else 0

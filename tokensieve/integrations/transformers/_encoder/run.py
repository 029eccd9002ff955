"""Turn a model and its processor's output into `Prompts`. All the families share these steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._encoder.feature_rows import Features
from tokensieve.integrations.transformers._encoder.skipping import Skipping, SkippingCall
from tokensieve.integrations.transformers._families import registry
from tokensieve.integrations.transformers._families.base import PromptFormat
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._families.parts import core_of
from tokensieve.integrations.transformers._generation.pruned_cache import CACHES, FEATURES
from tokensieve.integrations.transformers._methods.item import Item
from tokensieve.integrations.transformers._result.assembly import Encoded, EncoderRun, Prompts
from tokensieve.integrations.transformers._transfers import on_host, to_device, to_host

# These describe the prompt as it stands, and we cannot rewrite them.
_REFUSED = ("position_ids", "inputs_embeds", "image_hidden_states", *CACHES)
_NO_SKIPPING = Skipping()


@on_host()
def encode(
    model: Any,
    inputs: Mapping[str, Any],
    skipping: Skipping = _NO_SKIPPING,
    questions: list[list[int]] | None = None,
    run: EncoderRun | None = None,
) -> Prompts:
    """Run the vision encoder, and find each image and video in the prompts.

    `questions` has the token ids that stand for the text: one list for all the prompts, or one for
    each. `run` is from an earlier call on the same media, and saves running the encoder again.
    """
    kind, core = registry.family_of(model), core_of(model)
    special = model.generation_config.pad_token_id, model.generation_config.eos_token_id
    ids, attended = _checks.ids_and_mask("inputs", inputs, *special)
    others = _others(inputs, kind.inputs_read())
    device = _device_of(model, ids)
    given = [name for name in (*kind.sizes, *kind.per_token) if inputs.get(name) is not None]
    ids, attended, *values = to_host([ids, attended, *(torch.as_tensor(inputs[x]) for x in given)])
    family = kind(core, ids, attended, {**inputs, **dict(zip(given, values, strict=True))})
    if questions is not None:
        questions = _checks.for_each_prompt(questions, len(ids), model)

    run = run or _run_encoders(family, inputs, skipping)
    encoded = _encoded(family, run.outputs)
    items = _items(model, family, encoded, run.computed, questions, device) if encoded else []
    return Prompts(
        ids=ids,
        attended=attended,
        positions=family.positions(),
        per_token={name: family.inputs[name] for name in kind.per_token if name in given},
        items=items,
        encoded=encoded,
        run=run,
        pad_id=_pad_id(model, ids, attended),
        window=_checks.sliding_window(model),
        device=device,
        embed=None if registry.takes_features(core, kind) else model.get_input_embeddings(),
        others=others,
    )


@on_host()
def with_latest_media(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the pixels of earlier turns, given ids that hold only the end of a conversation."""
    kind = registry.family_of(model)
    given = [name for name in kind.sizes if inputs.get(name) is not None]
    ids, *values = to_host([inputs["input_ids"], *(torch.as_tensor(inputs[x]) for x in given)])
    inputs = {**inputs, **dict(zip(given, values, strict=True))}
    family = kind(core_of(model), ids, torch.ones_like(ids, dtype=torch.bool), inputs)
    for modality, names in kind.encoders.items():
        if inputs.get(names[0]) is not None:
            latest = family.latest(modality)
            inputs = inputs | {name: x if x.numel() else None for name, x in latest.items()}
    return dict(inputs)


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


def _run_encoders(
    family: PromptFormat, inputs: Mapping[str, Any], skipping: Skipping
) -> EncoderRun:
    for modality in family.encoders:
        if (family.is_any(modality) & ~family.attended).any():
            raise ValueError(f"attention_mask must not hide {modality} tokens")
    calls = _skipping_calls(family, skipping)
    cores = {name: call.core(family.core, family.tower_name) for name, call in calls.items()}
    outputs = {
        modality: _output(cores.get(modality, family.core), modality, names, inputs)
        for modality, names in family.encoders.items()
    }
    return EncoderRun(
        outputs={name: output for name, output in outputs.items() if output is not None},
        computed={name: call.computed for name, call in calls.items()},
    )


def _skipping_calls(family: PromptFormat, skipping: Skipping) -> dict[str, SkippingCall]:
    """Prepare a call of the vision tower for each modality, if any patches may be skipped."""
    if skipping.option is None and not skipping.always_runs:
        return {}
    if family.inputs.get(FEATURES):
        raise ValueError(
            f"{skipping.option} shortens the vision encoder's work, so inputs must hold the "
            f"pixels, got {FEATURES} that are already encoded"
        )
    if skipping.patch_cache is not None and len(family.ids) > 1:
        raise ValueError(
            f"patch_cache serves one stream, so inputs must hold one prompt, got {len(family.ids)}"
        )
    calls, options = {}, {**vars(family.core.config)}
    options |= {name: value for name, value in family.inputs.items() if value is not None}
    for modality, names in family.encoders.items():
        has_pixels = family.inputs.get(names[0]) is not None
        if layouts := family.pixel_layouts(modality) if has_pixels else []:
            if family.inputs[names[0]].is_floating_point():
                skipping.require_normalised()
            tower = family.tower_kind()(getattr(family.core, family.tower_name), layouts, options)
            calls[modality] = SkippingCall(tower, skipping, family.prompts_of(modality, layouts))
    return calls


def _encoded(family: PromptFormat, outputs: dict[str, Any]) -> dict[str, Encoded]:
    outputs = family.arranged(outputs)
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
    model: Any,
    family: PromptFormat,
    encoded: Mapping[str, Encoded],
    computed: Mapping[str, Sequence[Tensor | None]],
    questions: list[list[int]] | None,
    device: torch.device,
) -> list[Item]:
    layouts = {name: family.layouts(name, found.output) for name, found in encoded.items()}
    computed = family.arranged_items(computed) if computed else {}
    if questions is None:
        is_text = family.attended & ~family.in_vision()
        questions = [ids[mask].tolist() for ids, mask in zip(family.ids, is_text, strict=True)]
    words = family.ids.new_tensor([word for question in questions for word in question])
    texts, items = model.get_input_embeddings()(to_device(words, device)), list[Item]()
    for modality, found in encoded.items():
        by_row = to_device(texts, found.features.parts[0].device).split(list(map(len, questions)))
        for number, item in enumerate(_items_of(modality, found, layouts[modality], by_row)):
            items.append(
                item._replace(computed=computed[modality][number]) if modality in computed else item
            )
    items.sort(key=lambda item: (item.row, int(item.places[0, 0])))
    return [item._replace(number=number) for number, item in enumerate(items)]


def _items_of(
    modality: str, found: Encoded, layouts: list[MediaLayout], texts: Sequence[Tensor]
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
        yield Item(row, places, tokens, texts[row], layout)


def _device_of(module: Any, tensor: Tensor) -> torch.device:
    """Offloaded weights are on the meta device, and their hooks move the inputs themselves."""
    device: torch.device = module.device
    return tensor.device if device.type == "meta" else device


def _pad_id(model: Any, ids: Tensor, attended: Tensor) -> int:
    """Return the processor's own token of padding, if it used one."""
    edges = ids[:, [0, -1]][~attended[:, [0, -1]]]
    return int(edges[0]) if len(edges) else _checks.padding_id(model)

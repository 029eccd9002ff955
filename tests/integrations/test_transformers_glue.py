"""What `prune_inputs` costs around the ops: host syncs, memory, and copies of the features."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, is_visual
from tests.integrations.tower_oracle import parts, still_camera
from tokensieve import cdpruner, evs, patch_attention, patch_merge, patch_reuse, vidcom2
from tokensieve.integrations.transformers import prune_inputs
from tokensieve.integrations.transformers._encoder import run as encoder_run

READS = {
    "cpu", "item", "tolist", "numpy", "nonzero", "equal", "unique", "masked_select",
    "repeat_interleave", "__bool__", "__int__", "__index__", "__float__",
}  # fmt: skip
FAR = torch.device("cpu", 0)
OPS = [(vidcom2, "select"), (evs, "select"), (cdpruner, "select"), (cdpruner, "relevance")]


class Gpu(TorchFunctionMode):
    """Pretends that some tensors are on a GPU, with all that is computed from them or moved there.

    It lists the calls that would wait for that GPU, and refuses those that mix in a host tensor.
    """

    def __init__(self, *tensors):
        super().__init__()
        self.far, self.syncs, self.watching = WeakIdKeyDictionary(), [], True
        self.placed(tensors)

    def placed(self, values):
        self.far.update({x: True for x in tree_leaves(values) if isinstance(x, torch.Tensor)})
        return values

    def unwatched(self, function):
        """For the encoder, which is not ours, and for the ops, which have tests of their own."""

        def run(*arguments, **options):
            before, self.watching = self.watching, False
            result = function(*arguments, **options)
            self.watching = before
            if before:
                self.placed([result, getattr(result, "pooler_output", None)])
            return result

        return run

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        result = function(*arguments, **options)
        if not self.watching:
            return result
        name, leaves = function.__name__, tree_leaves((arguments, options))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        near = [x for x in tensors if x not in self.far]
        if len(near) == len(tensors):
            if not any(x is FAR for x in leaves):
                return result
            self.syncs += [] if options.get("non_blocking") or name == "arange" else ["upload"]
            return self.placed(result.clone())
        if function == torch.Tensor.is_cpu.__get__:
            return False
        if function == torch.Tensor.device.__get__:
            return FAR
        if name == "__getitem__" and near and arguments[0] in self.far:
            self.syncs.append("upload")  # torch uploads an index that is on the host.
        else:
            assert not any(x.ndim for x in near), f"{name} mixes devices"
        by_mask = name.endswith("etitem__") and any(
            isinstance(x, torch.Tensor) and x.dtype == torch.bool for x in tree_leaves(arguments[1])
        )
        if name in READS or by_mask:
            self.syncs.append(name)
        return result.clone() if name == "cpu" else self.placed(result)


def test_the_pretended_gpu_sees_syncs():
    x, host = torch.ones(3), torch.ones(3)
    with Gpu(x) as gpu:
        int((x + 1).sum()), x[x > 0], host.to(x.device), x.cpu().tolist(), host.tolist()
        with pytest.raises(AssertionError, match="mixes devices"):
            x + host
    assert gpu.syncs == ["__int__", "__getitem__", "upload", "cpu"]


@pytest.mark.parametrize("kind", vlms.kinds())
def test_two_syncs_whatever_the_batch(monkeypatch, kind):
    model, gpu = vlms.load(kind)[0], Gpu()
    gpu.placed(list(model.parameters()))
    for owner, name in [*OPS, (encoder_run, "_output")]:
        monkeypatch.setattr(owner, name, gpu.unwatched(getattr(owner, name)))
    batch = vlms.process(kind, *BATCH)
    for method, inputs, syncs in [
        ("vidcom2", gpu.placed(vlms.process(kind, MIXED)), 2),
        ("cdpruner", gpu.placed(tree_map_only(torch.Tensor, torch.clone, batch)), 2),
        ("evs", batch, int(kind not in vlms.NO_VIDEO)),
    ]:
        gpu.syncs.clear()
        with gpu:
            pruned = prune_inputs(model, inputs, method=method, q=0.5)
        assert gpu.syncs == ["cpu"] * syncs
        assert all(x in gpu.far for x in [*tree_leaves(pruned.data), pruned.kept])


@pytest.mark.parametrize(
    "kind", vlms.kinds(["smolvlm", "qwen2_5_vl", "llava_onevision", "internvl"])
)
@pytest.mark.parametrize("option", [{"reuse": 0.08}, {"merge": 0.5}], ids=["reuse", "merge"])
def test_the_pixels_add_one_sync_and_only_reuse_one_for_each_block(monkeypatch, kind, option):
    model, gpu = vlms.load(kind)[0], Gpu()
    gpu.placed([*model.parameters(), *model.buffers()])
    for op in (patch_reuse.select, patch_reuse.spread, patch_merge.merge, patch_attention.attend):
        monkeypatch.setattr(f"{op.__module__}.{op.__name__}", gpu.unwatched(op))
    for prompts in (["A video4 b"], BATCH):
        inputs, syncs = gpu.placed(vlms.process(kind, *prompts, media=still_camera)), []
        for options in ({}, option):
            gpu.syncs.clear()
            with gpu:
                pruned = prune_inputs(model, inputs, **options)
            syncs.append(Counter(gpu.syncs))
        assert pruned.computed < 1
        # Images that have a call of the encoder to themselves add one, unless none has a like.
        apart = ["llava_onevision", *["qwen2_5_vl"] * ("merge" in option)]
        calls = 1 + (kind in apart and prompts == BATCH)
        assert syncs[1] - syncs[0] == {"cpu": calls + len(parts(model)[1]) * ("reuse" in option)}


class LiveBytes(TorchDispatchMode):
    """Finds the most memory that the results of operators held at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = WeakIdKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.storages[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.storages.values()))
        return result


@pytest.mark.model
@pytest.mark.parametrize("frames", [16, 160])
def test_merging_needs_no_more_memory_than_the_plain_encoder_and_reuse_little_more(frames):
    def one_still_corner(word, seed):
        video = vlms.media(word, seed)
        video[:, :8, :16] = 0
        return video

    config = copy.deepcopy(
        vlms.load("smolvlm")[0].config
    )  # An MLP is four times as wide, as usual.
    config.vision_config.update(
        {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    )
    model, peaks = transformers.AutoModelForImageTextToText.from_config(config), []
    inputs = vlms.process("smolvlm", f"A video{frames} b", media=one_still_corner)
    reusing = ({"reuse": 0.08, "reuse_tolerance": x} for x in (0, torch.inf))
    for options in ({}, {"merge": 0.15}, *reusing):  # The first block merges as with 12 at 0.9.
        with LiveBytes() as memory:
            pruned = prune_inputs(model, inputs, **options)
        peaks.append(memory.peak)
    assert 0.9 < pruned.computed < 1
    assert all(0.5 * peaks[0] < peak <= 1.1 * peaks[0] for peak in peaks[1:])
    assert peaks[1] <= peaks[0]


class Copies(TorchDispatchMode):
    """Counts the rows that are written from the given tensors, or from copies of them."""

    def __init__(self, tensors):
        super().__init__()
        self.sources, self.rows = list(tensors), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        known = {x.untyped_storage().data_ptr() for x in self.sources}
        read = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        writes = not function.is_view and "empty" not in function.__name__
        if writes and any(x.untyped_storage().data_ptr() in known for x in read):
            if function == torch.ops.aten.index_put_.default:  # The model's own merge, on 5.17.
                return result
            if function.namespace == "aten":  # The ops are not glue.
                self.sources.append(result)
                self.rows += result.shape[:-1].numel()
        return result


@pytest.mark.parametrize("kind", vlms.kinds(["qwen3_vl", "qwen2_vl", "llava", "internvl", "glm4v"]))
@pytest.mark.parametrize("method", ["vidcom2", "cdpruner"])
def test_only_the_kept_features_are_copied_and_only_once(monkeypatch, kind, method):
    model, inputs, copies = vlms.load(kind)[0], vlms.process(kind, *BATCH), Copies([])
    encode = encoder_run._output

    def encoded(*arguments):
        output = encode(*arguments)
        for name in ("pooler_output", "deepstack_features"):
            copies.sources += [x for x in tree_leaves(getattr(output, name, ())) if x is not None]
        return output

    monkeypatch.setattr(encoder_run, "_output", encoded)
    with copies:
        pruned = prune_inputs(model, inputs, method=method, q=0.5)
    levels = 3 if kind == "qwen3_vl" else 1
    assert copies.rows == levels * is_visual(model, pruned.input_ids).sum()

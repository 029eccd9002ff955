"""What `prune_inputs` costs around the ops: host syncs, and copies of the features."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, is_visual
from tokensieve import cdpruner, evs, vidcom2
from tokensieve.integrations.transformers import _encoding, prune_inputs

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
            self.syncs += [] if options.get("non_blocking") else ["upload"]
            return self.placed(result.clone())
        if function == torch.Tensor.is_cpu.__get__:
            return False
        if function == torch.Tensor.device.__get__:
            return FAR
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
    for owner, name in [*OPS, (_encoding, "_output")]:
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
    encode = _encoding._output

    def encoded(*arguments):
        output = encode(*arguments)
        for name in ("pooler_output", "deepstack_features"):
            copies.sources += [x for x in tree_leaves(getattr(output, name, ())) if x is not None]
        return output

    monkeypatch.setattr(_encoding, "_output", encoded)
    with copies:
        pruned = prune_inputs(model, inputs, method=method, q=0.5)
    levels = 3 if kind == "qwen3_vl" else 1
    assert copies.rows == levels * is_visual(model, pruned.input_ids).sum()

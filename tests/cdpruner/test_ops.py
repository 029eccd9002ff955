"""The public functions: their options, their arguments, and their place in PyTorch."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.helpers import assert_ignores_global_modes, assert_same, astronaut, randn
from tokensieve import cdpruner

X, T = torch.zeros(4, 8), torch.zeros(2, 8)


@pytest.mark.parametrize(
    ("tokens", "percent", "count"),
    [(576, 0, 576), (5, 50, 3), (7, 50, 4), (10, 75, 3), (1088, 87.5, 136), (9, 99.9, 1),
     (0, 50, 0), (15, 90, 1)],  # 1 − 0.9 is just under 0.1, in OpenVINO too.
)  # fmt: skip
def test_keep_count(tokens, percent, count):
    assert cdpruner.keep_count(tokens, percent) == count


@pytest.mark.parametrize("weighting", ["blend", "exp"])
@pytest.mark.parametrize(("w", "negate"), [(0, False), (0.3, True), (0.9, False), (1, True)])
def test_options_give_the_oracles_tokens(device, backend, weighting, w, negate):
    tokens, text = astronaut(90, 96, device)
    options = {"relevance_weight": w, "weighting": weighting, "negate": negate}
    expected = cdpruner.select(tokens.double(), text, 20, backend="reference", **options)
    assert_same([cdpruner.select(tokens, text, 20, backend=backend, **options)], [expected])


def test_relevance_is_the_scaled_mean_cosine(device, backend):
    tokens, text = astronaut(70, 100, device)
    tokens = tokens.view(5, 2, 7, 100).transpose(0, 1)
    text = text.repeat(9, 1)[:101].bfloat16()  # Long enough for slabs, and of another dtype.
    cosines = -torch.cosine_similarity(tokens[..., None, :].double(), text.double(), -1).mean(-1)
    low, high = cosines.aminmax(dim=-1, keepdim=True)
    r = cdpruner.relevance(tokens, text, negate=True, backend=backend)
    torch.testing.assert_close(
        r, ((cosines - low) / (high - low + 1e-6)).float(), rtol=0, atol=2e-6
    )
    listed = cdpruner.relevance(list(tokens), text, negate=True, backend=backend)
    assert_same(listed, r)


@pytest.mark.parametrize("weighting", ["blend", "exp"])
def test_supplied_relevance_replaces_the_text(device, backend, weighting):
    tokens, text = astronaut(60, 64, device)
    tokens = tokens.view(2, 30, 64)

    def select(text, **options):
        return cdpruner.select(tokens, text, 9, weighting=weighting, backend=backend, **options)

    r = cdpruner.relevance(tokens, text, backend=backend).T.contiguous().T
    assert_same(
        [select(None, relevance=r), select(-text, relevance=r, negate=True)], [select(text)] * 2
    )
    assert not torch.equal(select(None, relevance=1 - r.half()), select(text))


def test_supplied_relevance_is_not_rescaled(device, backend):
    tokens = torch.tensor([[1, 0], [1, 0.5], [0, 1]], device=device)

    def select(*r):
        given = torch.tensor(r, device=device)
        return cdpruner.select(
            tokens, None, 2, relevance=given, relevance_weight=1, backend=backend
        )

    assert select(1, 0.95, 0.9).tolist() == [0, 2]
    assert select(1, 0.5, 0).tolist() == [0, 1]
    assert select(30, 28.5, 27).tolist() == [0, 2]


@pytest.mark.parametrize(("n", "keep"), [(75, 21), (74, 20), (9, 1), (1, 1), (3, 3)])
def test_split_solves_two_halves_relevance_included(device, backend, n, keep):
    tokens, text = astronaut(2 * n, 48, device)
    tokens = tokens.view(2, n, 48)
    first = cdpruner.select(tokens[:, : n // 2], text, keep // 2, backend=backend)
    second = cdpruner.select(tokens[:, n // 2 :], text, keep - keep // 2, backend=backend)
    both = cdpruner.select(tokens, text, keep, split=True, backend=backend)
    assert_same([both], [torch.cat([first, n // 2 + second], 1)])


def test_split_spends_half_of_the_places_on_a_blank_half(device, backend):
    """The example of docs/cdpruner.md."""
    tokens = torch.eye(5, device=device)[[0, 1, 2, 3, 4, 4, 4, 4]]
    assert cdpruner.select(tokens, None, 4, backend=backend).tolist() == [0, 1, 2, 3]
    assert cdpruner.select(tokens, None, 4, split=True, backend=backend).tolist() == [0, 1, 4, 5]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("supplied", [False, True])
def test_a_list_equals_its_items(device, backend, split, supplied):
    tokens, text = astronaut(170, 40, device)
    lengths, keeps = [3, 0, 135, 1, 24, 7], [3, 0, 17, 1, 0, 4]
    items = tokens.split(lengths)
    given = randn(170).abs().to(device).split(lengths) if supplied else None
    options = {"split": split, "backend": backend}
    alone = [
        cdpruner.select(item, text, keep, relevance=given and given[i], **options)
        for i, (item, keep) in enumerate(zip(items, keeps, strict=True))
    ]
    together = cdpruner.select(items, text, keeps, relevance=given, **options)
    assert isinstance(together, list)
    assert_same(together, alone)


def test_a_list_takes_one_keep_for_all(device, backend):
    items = list(astronaut(12, 8, device)[0].split([5, 7]))
    for keep in (0, 4):
        assert [len(x) for x in cdpruner.select(items, None, keep, backend=backend)] == [keep] * 2
    assert cdpruner.select([], None, 3, backend=backend) == []


@pytest.mark.parametrize(
    ("shape", "keep"), [((0, 8), 0), ((0, 4, 8), 2), ((3, 0, 8), 0), ((2, 3, 4, 8), 2)]
)
def test_leading_and_empty_dimensions(device, backend, shape, keep):
    tokens = randn(*shape).to(device)
    picks = cdpruner.select(tokens, None, keep, backend=backend)
    order = cdpruner.greedy_map(tokens @ tokens.mT, keep, backend=backend)
    assert (
        (picks.shape, picks.dtype)
        == (order.shape, order.dtype)
        == ((*shape[:-2], keep), torch.int64)
    )
    assert cdpruner.relevance(tokens, None, backend=backend).shape == shape[:-1]


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_greedy_map_takes_strided_kernels_of_any_scale(device, backend, scale):
    factor = randn(2, 140, 60).double()
    kernel = factor @ factor.mT * scale
    expected = cdpruner.greedy_map(kernel[:, ::2, ::2], 40)
    strided = kernel.float().to(device).mT[:, ::2, ::2]
    assert_same([cdpruner.greedy_map(strided, 40, backend=backend)], [expected])


@pytest.mark.parametrize("n", [40, 300])
def test_the_default_dtype_and_autocast_change_nothing(device, backend, n):
    tokens, text = astronaut(n, 64, device)
    kernel = tokens @ tokens.T

    def run():
        return (
            cdpruner.select(tokens, text, 30, backend=backend),
            cdpruner.relevance(tokens, text, backend=backend),
            cdpruner.greedy_map(kernel, 30, backend=backend),
        )

    assert_ignores_global_modes(run, device)


def huge(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "error", "message"),
    [
        ("select", (X, T, 5), {}, ValueError, "keep must be from 0 to 4, got 5"),
        ("select", (X, T, -1), {}, ValueError, "keep must be from 0 to 4, got -1"),
        ("select", (X, T, 0.5), {}, TypeError, "keep must be an integer, got 0.5"),
        ("select", (X, T, [2]), {}, TypeError, "keep must be an integer, got list"),
        (
            "select",
            (X, T[:, :7], 2),
            {},
            ValueError,
            "text must have the tokens' 8 channels, got 7",
        ),
        ("select", (X, T[:0, :7], 0), {}, ValueError, "text must have the tokens' 8 channels"),
        ("select", (X, T[0], 2), {}, ValueError, r"text must have shape \[M, D\], got \[8\]"),
        ("select", (X, "a cat", 2), {}, TypeError, "text must be a tensor"),
        ("select", (X, T.long(), 2), {}, TypeError, "text must be float32.* got torch.int64"),
        (
            "select",
            (X, T.to("meta"), 2),
            {},
            ValueError,
            "text must be on the other tensors' device",
        ),
        ("select", (X[0], T, 2), {}, ValueError, r"tokens must have shape \[..., N, D\]"),
        ("select", (X.double(), T, 2), {}, TypeError, "float64 on the reference backend"),
        ("select", (X[:, :0], None, 2), {}, ValueError, "1 to 65,536 channels, got 0"),
        ("select", (huge(65_537, 1), None, 2), {}, ValueError, "may hold 65,536 tokens an item"),
        ("select", (huge(2**24, 2, 1), None, 2), {}, ValueError, "16,777,216 in all"),
        ("select", (X, T, 2), {"relevance_weight": 1.5}, ValueError, r"in \[0, 1\], got 1.5"),
        ("select", (X, T, 2), {"relevance_weight": torch.nan}, ValueError, "relevance_weight"),
        ("select", (X, T, 2), {"weighting": "log"}, ValueError, "'blend' or 'exp', got 'log'"),
        ("select", (X, T, 2), {"split": "no"}, TypeError, "split must be True or False, got 'no'"),
        ("select", (X, T, 2), {"negate": None}, TypeError, "negate must be True or False"),
        ("select", (X, T, 2), {"relevance": X[0]}, ValueError, r"shape \[4\], got \[8\]"),
        ("select", (X, T, 2), {"relevance": [1.0] * 4}, TypeError, "relevance must be a tensor"),
        ("select", ([X, X[:1]], T, 2), {}, ValueError, r"keep for tokens\[1\] must be from 0 to 1"),
        ("select", ([X, X], T, [2]), {}, ValueError, "keep must have 2 entries.* got 1"),
        ("select", ([X, X[:, :7]], T, 2), {}, ValueError, r"tokens\[1\] must have the width"),
        ("select", ([X, X.half()], T, 2), {}, ValueError, "got 8 and torch.float16"),
        ("select", ([X, X.to("meta")], T, 2), {}, ValueError, r"tokens\[1\] must be on"),
        ("select", ([X, X[None]], T, 2), {}, ValueError, r"tokens\[1\] must have shape \[N, D\]"),
        ("select", ([X], T[:, :7], 2), {}, ValueError, "text must have the tokens' 8 channels"),
        ("select", ([X], T, 2), {"relevance": X[:, 0]}, TypeError, "relevance must be a list"),
        ("select", ([X], T, 2), {"relevance": [X[0]]}, ValueError, r"relevance\[0\] must have"),
        ("relevance", (X, T[:, :7]), {}, ValueError, "text must have the tokens' 8 channels"),
        ("relevance", ([X, X[:, :7]], T), {}, ValueError, "tokens' 7 channels, got 8"),
        ("greedy_map", (X, 2), {}, ValueError, r"shape \[..., N, N\], got \[4, 8\]"),
        ("greedy_map", (X[:, :4], 5), {}, ValueError, "keep must be from 0 to 4, got 5"),
        ("greedy_map", (huge(65_537, 65_537), 5), {}, ValueError, "may hold 65,536 tokens"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(
    monkeypatch, function, arguments, options, error, message
):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        getattr(cdpruner, function)(*arguments, **options, backend="triton")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, 100), r"percentage in \[0, 100\), got 100"),
        ((5, -1), "got -1"),
        ((-1, 5), "at least 0"),
    ],
)
def test_keep_count_refuses_what_is_out_of_range(arguments, message):
    with pytest.raises(ValueError, match=message):
        cdpruner.keep_count(*arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16])
def test_a_list_ignores_an_autocast_to_any_dtype(device, backend, dtype, autocast):
    items = randn(14, 16).to(device, dtype).split([9, 5])
    r = [item[:, 0].abs() for item in items]
    expected = cdpruner.select(items, None, 2, relevance=r, backend=backend)
    with torch.autocast(device.type, autocast):
        assert_same(cdpruner.select(items, None, 2, relevance=r, backend=backend), expected)


def test_only_a_list_is_left_out_of_inductors_cuda_graphs():
    """It uploads its lengths from pageable memory, which no capture can hold."""

    def is_unsafe(tokens):
        graph = make_fx(lambda x: cdpruner.select(x, None, 2), tracing_mode="fake")(tokens).graph
        (op,) = (node.target for node in graph.nodes if "cdpruner" in str(node.target))
        return torch.Tag.cudagraph_unsafe in op.tags

    assert (is_unsafe([X, X[:3]]), is_unsafe(X)) == (True, False)

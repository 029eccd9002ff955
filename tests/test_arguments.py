"""A value means the same in every form that it comes in."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, randn
from tokensieve import _validate, cdpruner, evs, unmask, vidcom2

X = randn(2, 4, 4)

FORMS = {
    "NumPy scalar": lambda value: np.array(value)[()],
    "0-d array": np.array,
    "0-d tensor": lambda value: torch.from_numpy(np.array(value)),
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)

# A call of one value, a good value, and a bad one.
CALLS = {
    "vidcom2 q": (lambda v: vidcom2.select(X, v).indices, 0.5, 1.0),
    "vidcom2 keep": (lambda v: vidcom2.select(X, keep=v).indices, 3, 1),
    "evs q": (lambda v: evs.select(X, v).indices, 0.25, -0.5),
    "evs keep": (lambda v: evs.select(X, keep=v).indices, 5, 9),
    "vidcom2 count": (lambda v: vidcom2.low_variance_channels(X, v), 2, 5),
    "vidcom2 merge": (lambda v: vidcom2.compute_retention_mask(X[0], (2, 4, 2), v, 0.5), 2, 2.0),
    "vidcom2 size": (lambda v: vidcom2.compute_retention_mask(X[0], (v, 2, 1), 1, 0.5), 2, -2),
    "vidcom2 frames": (lambda v: vidcom2.compute_retained_tokens_count(9, v, 0.5), 3, True),
    "cdpruner keep": (lambda v: cdpruner.select(X, None, v), 2, -1),
    "cdpruner keeps": (lambda v: cdpruner.select([*X], None, v)[1], 2, 5),
    "cdpruner weight": (lambda v: cdpruner.select(X, X[0], 2, relevance_weight=v), 1.0, np.nan),
    "cdpruner split": (lambda v: cdpruner.select(X, None, 2, split=v), True, 1),
    "cdpruner negate": (lambda v: cdpruner.relevance(X, X[0], negate=v), True, 0.0),
    "cdpruner map": (lambda v: cdpruner.greedy_map(X @ X.mT, v), 2, 2.5),
    "cdpruner ratio": (lambda v: cdpruner.keep_count(576, v), 75, 100),
}


@forms
@pytest.mark.parametrize("name", CALLS)
def test_a_value_is_accepted_and_refused_alike(name, form):
    call, good, bad = CALLS[name]
    expected, actual = call(good), call(form(good))
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    with pytest.raises((TypeError, ValueError)) as plain:
        call(bad)
    with pytest.raises(plain.type) as other:
        call(form(bad))
    assert str(other.value) == str(plain.value)


@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_a_list_of_numbers_may_be_an_array(form):
    assert_same(cdpruner.select([*X], None, form([1, 3])), cdpruner.select([*X], None, [1, 3]))
    with pytest.raises(ValueError, match=r"keep for tokens\[1\] must be from 0 to 4, got 5"):
        cdpruner.select([*X], None, form([1, 5]))
    with pytest.raises(ValueError, match="each of std must be from 1e-30"):
        _validate.statistics("std", form([1.0, 0.0]), positive=True)


@pytest.mark.parametrize("value", [torch.zeros((), device="meta"), torch.zeros(1)])
def test_no_other_tensor_is_a_number(value):
    with pytest.raises(TypeError, match=f"q must be a number.* got a tensor .* on {value.device}"):
        vidcom2.select(X, value)


@pytest.mark.parametrize("value", [2**63, np.uint64(2**63), 10**30])
def test_an_integer_that_would_wrap_is_refused(value):
    assert _validate.integer("n", np.uint64(2**63 - 1), 0) == 2**63 - 1
    with pytest.raises(ValueError, match="n must be from 0 to 9,223,372,036,854,775,807, got"):
        _validate.integer("n", value, 0)


def test_an_integer_beyond_any_float_is_refused():
    with pytest.raises(ValueError, match=r"q must be a number in .* that a float holds"):
        vidcom2.select(X, 10**400)


@pytest.mark.long
@forms
def test_every_form_under_torch_compile(device, form):
    def prune(x, q, keep, split):
        kept = cdpruner.select(x + 1, None, keep, split=split, backend="triton")
        return kept, vidcom2.select(x, q, backend="triton").indices

    torch.compiler.reset()
    traced, x = torch.compile(prune, backend="eager"), X.to(device)
    for values in [(0.5, 2, True), (0.25, 3, False)]:  # The first values must not stick.
        assert_same(traced(x, *map(form, values)), prune(x, *values))
    with pytest.raises(ValueError, match=r"q must be a fraction in \[0, 1\), got 1.5"):
        traced(x, *map(form, (1.5, 2, True)))


@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_an_array_under_torch_compile(form):
    def prune(x, size, keeps):
        return evs.compute_retention_mask(x[0], size, 1, 0.25), *cdpruner.select([*x], None, keeps)

    torch.compiler.reset()
    traced = torch.compile(prune, backend="eager")
    for values in [([2, 2, 1], [1, 3]), ([1, 2, 2], [2, 0])]:
        assert_same(traced(X, *map(form, values)), prune(X, *values))


def test_one_graph_needs_python_numbers_and_says_so():
    torch.compiler.reset()
    traced = torch.compile(lambda x, q: vidcom2.select(x, q), fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="needs Python numbers"):
        traced(X, np.float64(0.5))


def test_the_inside_of_an_op_is_never_traced():
    graphs = []
    skipped = torch.compiler.disable(torch.ops.tokensieve.vidcom2_select.__call__, recursive=False)
    torch.compiler.reset()
    torch.compile(
        lambda x: skipped(x, 0.5, "reference"), backend=lambda g, _: graphs.append(g) or g
    )(X)
    assert graphs == []


@pytest.mark.parametrize("backend", ["reference", "triton", "auto"])
def test_a_tensor_from_inference_mode_is_written_outside_it(device, backend):
    with torch.inference_mode():
        canvas = torch.full((1, 1, 2), 8, device=device)
    predicted = torch.tensor([[[3, 4]]], device=device)
    unmask.apply_reveal(canvas, predicted, predicted.float(), 1, 8, 0.0, 0.0, backend=backend)
    assert canvas.tolist() == [[[8, 4]]]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 13)), max_size=4))
@example([(2, 1), (2, 1)])  # From `unfold`.
@example([(2, 3), (3, 2)])  # Interleaved, and apart.
@example([(3, 6), (4, 4)])  # Interleaved, and they meet.
def test_a_tensor_is_writable_unless_two_cells_meet(dimensions):
    shape, strides = [n for n, _ in dimensions], [stride for _, stride in dimensions]
    offsets = [np.dot(cell, strides) for cell in itertools.product(*map(range, shape))]
    tensor = torch.empty(200).as_strided(shape, strides)
    if len(set(offsets)) == len(offsets):
        _validate.writable("canvas", tensor)
    else:
        with pytest.raises(ValueError, match=r"canvas is written in place.* not share memory"):
            _validate.writable("canvas", tensor)


def test_the_overlap_check_traces_with_dynamic_shapes():
    def checked(x):
        _validate.writable("x", x)
        return x.add_(1)

    torch.compiler.reset()
    traced = torch.compile(checked, fullgraph=True, dynamic=True, backend="eager")
    assert traced(torch.zeros(3, 5, 8)[:, :4, ::2].mT).sum() == 48

"""The public functions: their results, their layouts, and their place in PyTorch."""

import pytest
import torch

from tests.helpers import assert_ignores_global_modes, assert_same, unmask_options
from tokensieve import unmask
from tokensieve.perf.suites.unmask import logits

MASK = 20


def masked(device, *shape, dtype=torch.int64):
    return torch.full(shape, MASK, dtype=dtype, device=device)


def step(canvas, c, u, backend, **options):
    options = {"class_temperature": 1.0, "top_k_ratio": 0.5, **options}
    options = unmask_options(canvas.device, len(canvas), **options)
    return unmask.step(canvas, c, u, mask_id=MASK, backend=backend, **options)


def test_time_steps_take_a_range_and_a_device():
    assert unmask.get_time_steps(2, 1, 0.5, 1).tolist() == [0.5, 0.75, 1]
    assert unmask.get_time_steps(2, 0.1, device=torch.device("meta")).is_meta


def test_a_slice_of_the_logits_equals_its_copy(device, backend):
    views = [x[:, :, 3:8] for x in logits((2, 2, 9, 21), device)]

    def run(c, u):
        generator = torch.Generator().manual_seed(0)
        return (
            *unmask.predict_tokens_with_scoring(c, u, MASK, 2, 1, generator, backend=backend),
            step(masked(device, 2, 2, 5), c, u, backend, reveal_counts=[4, 7]),
        )

    assert_same(run(*views), run(*(x.contiguous() for x in views)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_strided_canvas_is_updated_in_place_and_nothing_around_it(device, backend, dtype):
    c, u = logits((2, 2, 3, 21), device)
    predicted, scores = unmask.predict_tokens_with_scoring(c, u, MASK, 2, 0, backend=backend)
    predicted, scores = (x.mT.contiguous().mT for x in (predicted, scores))
    for update in (
        lambda canvas: step(canvas, c, u, backend, reveal_counts=[4, 5]),
        lambda canvas: unmask.apply_reveal(
            canvas, predicted, scores, 4, MASK, 0, 0, backend=backend
        ),
    ):
        whole, expected = masked(device, 2, 9, 5, 4, dtype=dtype)
        view, expected_view = (x[1:7:2, ::3, 1:3].permute(2, 1, 0) for x in (whole, expected))
        expected_view.copy_(update(masked(device, 2, 2, 3)))
        assert update(view) is view
        assert_same([whole], [expected])
        assert (whole != MASK).sum() >= 8


def test_offsets_equal_slicing_each_row(device, backend):
    c, u = logits((3, 2, 9, 21), device)
    u = u[:, :, :7]
    starts = {"c_offsets": [5, 0, 8], "u_offsets": [1, 3, 6]}
    lengths = [4, 2, 1]  # The last row ends with its logits, though the canvas is wider.
    canvas = step(
        masked(device, 3, 2, 4), c, u, backend, lengths=lengths, reveal_counts=[3] * 3, **starts
    )
    for row, (at_c, at_u, length) in enumerate(zip(*starts.values(), lengths, strict=True)):
        pair = c[row, None, :, at_c : at_c + length], u[row, None, :, at_u : at_u + length]
        alone = step(masked(device, 1, 2, length), *pair, backend, seeds=[row], reveal_counts=[3])
        assert_same([canvas[row, :, :length]], alone)
        assert (canvas[row, :, length:] == MASK).all()


def decode(lengths, seeds, frames, device, backend):
    """A whole schedule, with a stand-in model whose logits depend on each request's canvas."""
    canvas = masked(device, len(lengths), 2, frames)
    schedules = [unmask.build_reveal_schedule(length, 2, 3, 0.5) for length in lengths]
    history = []
    for index, counts in enumerate(torch.tensor(schedules, device=device).T):
        c, u = torch.full((2, *canvas.shape, 21), torch.nan, device=device)
        for row, length in enumerate(lengths):
            context = int(canvas[row, :, :length].sum())
            pair = (x[0].roll(context, -1) for x in logits((1, 2, length, 21), device))
            c[row, :, :length], u[row, :, :length] = pair
        torch.rand(len(lengths), device=device)
        step(
            canvas, c / 4, u / 4, backend,
            lengths=lengths, seeds=seeds, reveal_counts=counts, step_index=index,
        )  # fmt: skip
        history.append(canvas.clone())
    return torch.stack(history)


def test_a_request_decodes_alike_alone_batched_and_padded(device, backend):
    alone = decode([4], [7], 4, device, backend)[:, 0]
    padded = decode([4], [7], 9, device, backend)[:, 0]
    batched = decode([1, 4, 5], [7, 7, 3], 5, device, backend)[:, 1]
    assert_same([padded[..., :4], batched[..., :4]], [alone, alone])
    assert (alone != MASK).sum((1, 2)).tolist() == [2, 5, 8]
    assert (padded[..., 4:] == MASK).all()
    assert not torch.equal(decode([4], [8], 4, device, backend)[:, 0], alone)


def test_both_backends_decode_token_for_token(device):
    runs = [decode([3, 5], [-1, 2**62], 5, device, name) for name in ("triton", "reference")]
    assert_same(runs[:1], runs[1:])


def test_the_step_may_be_an_int_or_a_tensor(device, backend):
    c, u = (x / 9 for x in logits((2, 2, 3, 21), device))

    def run(index):
        return step(masked(device, 2, 2, 3), c, u, backend, step_index=index)

    first, second = run(5), run(6)
    assert not torch.equal(first, second)
    assert_same([run(torch.tensor(5)), run(torch.tensor(6, device=device))], [first, second])
    table = torch.tensor([[5, 0], [6, 0]], dtype=torch.int32, device=device)
    assert_same(run(table[:, 0]), [first[0], second[1]])


def test_values_on_the_device_are_clamped(device, backend):
    c, u = logits((2, 1, 3, 21), device)
    huge = 2**63 - 1
    wild = {"lengths": [huge, 2**32], "c_offsets": [-huge, huge], "u_offsets": [2**32, -1]}
    tame = {"lengths": [3, 3], "c_offsets": [0, 2], "u_offsets": [2, 0]}
    assert_same(*([step(masked(device, 2, 1, 3), c, u, backend, **o)] for o in (wild, tame)))
    idle = step(masked(device, 2, 1, 3), c, u, backend, lengths=[-1, 3], reveal_counts=[2, -huge])
    assert (idle == MASK).all()


def test_equal_ranks_are_revealed_in_order(device, backend):
    scores = torch.tensor([[[-0.0, -5.0, 0.0], [5.0, 5.0, 5.0]]], device=device).bfloat16()
    canvas = masked(device, 1, 2, 3)
    unmask.apply_reveal(canvas, canvas * 0, scores, 1, MASK, 5, 0, backend=backend)
    unmask.apply_reveal(canvas, canvas * 0 + 1, scores, 3, MASK, 5, 0, backend=backend)
    assert canvas.tolist() == [[[0, MASK, 1], [1, 1, MASK]]]


def test_generators_are_used_as_the_original_uses_them(device, backend):
    c, u = logits((1, 2, 3, 21), device)
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    untouched = torch.get_rng_state()
    for temperature, count in [(0, 1), (1, 0), (1, -1), (1, 99), (1, 1)]:
        pair = unmask.predict_tokens_with_scoring(c, u, MASK, 2, temperature, ours, backend=backend)
        canvas = masked(device, 1, 2, 3)
        unmask.apply_reveal(canvas, *pair, count, MASK, 5, temperature, ours, backend=backend)
        assert (canvas != MASK).sum() == min(max(count, 0), 6)
        for shape in [c.shape, canvas.shape][: temperature * (2 if count > 0 else 1)]:
            torch.rand(shape, generator=theirs)
        assert torch.equal(ours.get_state(), theirs.get_state())
    step(masked(device, 1, 2, 3), c, u, backend)
    assert torch.equal(torch.get_rng_state(), untouched)


def test_without_guidance_the_unconditional_logits_are_not_read(device, backend):
    c, u = logits((1, 2, 2, 21), device)
    results = [
        step(masked(device, 1, 2, 2), c, unused, backend, guidance_scale=0)
        for unused in (None, u * torch.nan)
    ]
    assert_same(results[:1], results[1:])


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_an_empty_canvas(device, backend, shape):
    canvas, c = masked(device, *shape), torch.zeros(*shape, 21, device=device)
    tokens, scores = unmask.predict_tokens_with_scoring(c, c, MASK, 2, 1, backend=backend)
    assert (tokens.shape, tokens.dtype, scores.shape) == (shape, torch.int64, shape)
    assert unmask.apply_reveal(canvas, tokens, scores, 1, MASK, 5, 5, backend=backend) is canvas
    none = torch.zeros(shape[0], dtype=torch.int64, device=device)
    assert step(canvas, c, c, backend, reveal_counts=none, seeds=none) is canvas


def everything(canvas, c, u, counts, index, backend):
    predicted, scores = unmask.predict_tokens_with_scoring(c, u, MASK, 2, 0, backend=backend)
    unmask.apply_reveal(canvas, predicted, scores, index, MASK, 5, 0, backend=backend)
    unmask.step(
        canvas, c, u, mask_id=MASK, reveal_counts=counts, seeds=counts, step_index=index,
        lengths=counts + 1, class_temperature=0.5, guidance_scale=counts - 1.0, backend=backend,
    )  # fmt: skip
    return canvas, scores


def test_the_default_dtype_and_inference_mode_change_nothing(device, backend):
    c, u = logits((1, 2, 3, 21), device)
    counts = torch.tensor([2], device=device)

    def run():
        generator = torch.Generator().manual_seed(0)
        return (
            *everything(masked(device, 1, 2, 3), c, u, counts, 1, backend),
            *unmask.predict_tokens_with_scoring(c, u, MASK, 2, 9, generator, backend=backend),
            unmask.get_time_steps(32, 0.1),
        )

    assert_ignores_global_modes(run, device)

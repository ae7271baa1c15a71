"""The CTC loss and its gradient, against eager's in float64."""

import pytest
import torch
import torch.nn.functional as F

from ipu_dynamo.capture.replacements.ctc import ctc_loss
from ipu_dynamo.errors import DeviceError
from tests.lowering.kernels.conftest import run_at_both_ends


def with_gradient(loss, **options):
    def both(log_probs, *others):
        log_probs = log_probs.detach().requires_grad_()
        losses = loss(log_probs, *others, reduction="none", **options)
        return losses.detach(), *torch.autograd.grad(losses, log_probs, torch.arange(1.0, losses.shape[0] + 1))

    return both


def samples(frames, lengths, classes=5, blank=0, dtype=torch.float32):
    """Few classes make labels repeat. The padding is no class at all."""
    torch.manual_seed(0)
    frames, lengths = torch.tensor(frames), torch.tensor(lengths)
    log_probs = torch.randn(len(frames), int(frames.max()), classes, dtype=dtype).log_softmax(2).transpose(0, 1)
    targets = (torch.randint(1, classes, (len(lengths), int(lengths.max()))) + blank) % classes
    return log_probs, targets.where(torch.arange(targets.shape[1]) < lengths[:, None], -100), frames, lengths


def assert_matches_eager(compiled, args, **options):
    exact = with_gradient(F.ctc_loss, **options)(args[0].double(), *args[1:])
    tolerance = 1e-5 if args[0].dtype == torch.float32 else 1e-12
    for ours, theirs in zip(run_at_both_ends(compiled, args), exact, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=10 * tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "blank", "zero_infinity"),
    [(torch.float32, 0, False), (torch.float32, 4, True), (torch.float64, 2, False)],
)
def test_targets_around_the_vector_width_and_at_the_edges(dtype, blank, zero_infinity, compile_guarded):
    """The last four are empty, impossible, without frames, and both empty and without frames."""
    args = samples([40, 31, 40, 20, 25, 1, 9, 3, 0, 0], [17, 16, 15, 8, 7, 1, 0, 4, 1, 0], blank=blank, dtype=dtype)
    options = {"blank": blank, "zero_infinity": zero_infinity}
    assert_matches_eager(compile_guarded(with_gradient(ctc_loss, **options), *args), args, **options)


@pytest.mark.parametrize("is_joined", [False, True])
def test_sizes_that_are_known_only_at_run_time(is_joined, compile_guarded):
    def case(*sizes):
        log_probs, targets, *lengths = samples(*sizes)
        return log_probs, targets[targets >= 0] if is_joined else targets, *lengths

    compiled = compile_guarded(with_gradient(ctc_loss), *case([30, 9, 12], [11, 2, 4], 6), symbolic=True)
    assert_matches_eager(compiled, case([50, 37, 21, 8], [19, 3, 9, 2], 7))


@pytest.mark.parametrize("shape", [(2, 0), (0,)])
def test_no_labels_at_all(shape, compile_guarded):
    log_probs, _, *lengths = samples([3, 2], [0, 0])
    args = log_probs, torch.zeros(shape, dtype=torch.int64), *lengths
    assert_matches_eager(compile_guarded(with_gradient(ctc_loss), *args), args)


def test_classes_that_are_ruled_out_get_no_gradient_and_a_nan_stays_in_its_sample(run_guarded):
    log_probs, *others = samples([9, 9], [3, 3])
    log_probs[2, 0, 1:] = -torch.inf
    log_probs[4, 1] = torch.nan
    (losses, gradient), _ = run_guarded(with_gradient(ctc_loss), log_probs, *others)
    torch.testing.assert_close(losses, F.ctc_loss(log_probs, *others, reduction="none"), equal_nan=True)
    assert gradient[:, 0].isfinite().all() and not gradient[2, 0, 1:].any() and gradient[4, 1].isnan().all()


def test_bad_lengths_and_labels_are_named_and_lead_nowhere_outside(compile_guarded):
    args = samples([6, 5], [3, 2])
    compiled = compile_guarded(with_gradient(ctc_loss), *args)
    for position, message, too_large in [(1, "A label", 5), (2, "An input length", 7), (3, "A target length", 4)]:
        for value in (-1, too_large, 2**40):
            spoilt = [arg.clone() for arg in args]
            spoilt[position].view(-1)[0] = value
            with pytest.raises(DeviceError, match=f"{message} of the CTC loss"):
                run_at_both_ends(compiled, spoilt)
    assert_matches_eager(compiled, args)

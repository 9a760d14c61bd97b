from dataclasses import replace

import pytest
import torch
from gpytorch.kernels import MaternKernel

from ax_rho.models.curves.basis import matern, whitening
from ax_rho.models.curves.kernel_sums import kernel_sums
from ax_rho.models.curves.learn import learn_curves
from ax_rho.models.curves.residuals import linear_residuals
from ax_rho.models.curves.screen import screen
from ax_rho.models.hierarchical import CurveTerms, Structure, fit
from ax_rho.models.observed_rows import Rows, joined
from ax_rho.models.statistics import summarise
from ax_rho.models.tests.reference import F64, normal, seeded


def with_constant(x):
    return torch.cat([torch.ones_like(x[:, :1]), x], 1)


def sample_of(gain, seed=0, size=2000, n_features=8, shared=lambda x: 0):
    """Two arms with unit noise, of which the second is better by `gain(x)`."""
    generator, arm = seeded(seed), torch.arange(size) % 2
    x = normal(generator, size, n_features)
    outcome = shared(x) + (arm - 0.5) * gain(x) + normal(generator, size)
    return Rows.shuffled(with_constant(x), arm, outcome)


def share_of_gain(sample, gain):
    """What the fitted policy earns on new people, as a share of what the best one does."""
    basis = learn_curves(sample, 2)
    terms = tuple(CurveTerms(c.width, c.shared_size, c.arm_size) for c in basis.curves)
    data = summarise(sample.design, sample.arm, sample.outcome, 2, basis=basis)
    x = normal(seeded(99), 2000, sample.design.shape[1] - 1)
    choice = fit(data, structure=Structure(curves=terms)).predict(basis(with_constant(x)))
    return float(((2 * choice.argmax(1) - 1) * gain(x)).mean() / gain(x).abs().mean())


def test_the_kernel_is_gpytorchs():
    points, kernel = normal(seeded(0), 9, 3), MaternKernel(nu=1.5).double()
    kernel.lengthscale = torch.tensor(3**0.5, dtype=F64)
    expected = kernel(points, points[:4]).to_dense().detach()
    torch.testing.assert_close(matern(points, points[:4]), expected, atol=1e-6, rtol=0)


def test_the_kernels_sums_and_their_gradient_are_autograds():
    sample = sample_of(lambda x: x[:, 0] ** 2, size=9000, n_features=3)
    rows = linear_residuals(replace(sample, weight=0.5 + sample.design[:, 1].abs()))
    in_doubles = {name: getattr(rows, name).double() for name in ("features", "residual", "weight")}
    rows, generator = replace(rows, **in_doubles), seeded(1)
    metric, landmarks = (normal(generator, size, 2).requires_grad_() for size in (3, 30))
    root, weights = whitening(landmarks, 1e-3), normal(generator, 2, 31, 31)
    plainly = rows.gram(matern(rows.features @ metric, landmarks) @ root, rows.residual[:, None])
    found, expected = (
        (sums, torch.autograd.grad((sums * weights).sum(), [metric, landmarks], retain_graph=True))
        for sums in (kernel_sums(rows, metric, landmarks, root), plainly)
    )
    torch.testing.assert_close(found, expected)


GAINS = {
    "band": lambda x: 1.5 - 3.0 * (x[:, 3].abs() > 0.7),
    "u_shape": lambda x: x[:, 1] ** 2 - 1,
    "either_or": lambda x: 1.5 * (x[:, 0] * x[:, 5]).sign(),
}


@pytest.mark.parametrize("gain", GAINS.values(), ids=GAINS)
def test_what_no_line_can_follow_is_found_among_useless_features(gain):
    assert share_of_gain(sample_of(gain, n_features=25), gain) > 0.8


def test_a_strong_shared_curve_in_other_features_does_not_hide_the_arms():
    sample = sample_of(GAINS["band"], shared=lambda x: 3 * (2 * x[:, 0]).sin() + x[:, 1] * x[:, 2])
    shared, by_arm = learn_curves(sample, 2).curves
    assert set(shared.metric[1:].norm(dim=1).topk(3).indices.tolist()) == {0, 1, 2}
    assert by_arm.metric[1:].norm(dim=1).argmax() == 3
    assert share_of_gain(sample, GAINS["band"]) > 0.75


def null_sample(kind, seed):
    sample = sample_of(lambda x: x[:, 0], seed, 600, 4, shared=lambda x: x.sum(1))
    noise, x = normal(seeded(seed + 1000), 600), sample.design
    if kind == "rare":
        return replace(sample, outcome=(noise > 2).double())
    if kind == "uneven_noise":
        return replace(sample, outcome=noise * (x[:, 1] / 2).exp())
    if kind == "categories":
        level = (noise.abs() * 2).long().clamp_max(5)
        design = with_constant(torch.nn.functional.one_hot(level, 6).double())
        return replace(sample, design=design, outcome=level % 2 + normal(seeded(seed), 600))
    return sample


@pytest.mark.parametrize("kind", ["linear", "rare", "uneven_noise", "categories"])
def test_false_alarms_are_as_rare_as_the_level_says(kind):
    found = [screen(linear_residuals(null_sample(kind, seed))) for seed in range(50)]
    # Of 100 tests at 2%, more than 7 fire once in a thousand times.
    assert sum(signs.p_value < 0.02 for pair in found for signs in pair) <= 7


def test_one_large_arm_does_not_make_the_others_slopes_pass_for_curves():
    """As after a batch in which a guardrail kept most people on the status quo."""
    for seed in range(6):
        generator, size = seeded(seed), 30_000
        x, arm = normal(generator, size, 10), (torch.arange(size) % 30 - 23).clamp_min(0)
        outcome = 0.4 * (arm % 2) * x[:, 0] + normal(generator, size)
        assert learn_curves(Rows.shuffled(with_constant(x), arm, outcome), 7) is None


def test_a_simple_curve_takes_few_landmarks_however_many_the_rows():
    gain = GAINS["u_shape"]
    sample = sample_of(gain, size=20_000)
    assert all(len(curves.landmarks) <= 96 for curves in learn_curves(sample, 2).curves)
    assert share_of_gain(sample, gain) > 0.995


def test_columns_are_centred_uncorrelated_and_ordered():
    sample = sample_of(GAINS["u_shape"])
    columns = learn_curves(sample, 2).curves[-1](sample.design)
    covariance = columns.T @ columns / len(columns)
    torch.testing.assert_close(covariance, covariance.diag().diag(), atol=1e-4, rtol=0)
    assert columns.mean(0).abs().max() < 1e-4 and (covariance.diag().diff() < 1e-6).all()
    assert covariance.trace() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("size", [300, 1500])
def test_no_landmark_is_a_person(size):
    sample = sample_of(lambda x: 4 * x[:, 0] * x[:, 1], size=size, n_features=4)
    sample.design[:3, 1:] *= 3  # Those far from everyone would get a cluster to themselves.
    for curves in learn_curves(sample, 2).curves:
        people = (sample.design - curves.centre) @ curves.metric.double()
        assert torch.cdist(people, curves.landmarks.double()).min() > 1e-3


def test_a_category_that_the_sample_lacks_changes_nothing():
    sample = sample_of(GAINS["u_shape"], size=500)
    wider = replace(sample, design=torch.nn.functional.pad(sample.design, (0, 2)))
    plain, padded = (learn_curves(rows, 2)(sample.design) for rows in (sample, wider))
    torch.testing.assert_close(plain, padded)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_global_settings_do_not_matter(mode):
    sample = sample_of(GAINS["u_shape"], size=500)
    expected = learn_curves(sample, 2)(sample.design)
    torch.set_default_dtype(F64)
    try:
        with mode():
            found = learn_curves(sample.lowest(500), 2)(sample.design)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected)


AWKWARD = {
    "copied_features": lambda s: replace(s, design=s.design[:, [0, 2, 2, 2]]),
    "three_kinds_of_unit": lambda s: replace(s, design=s.design[:, [0, 2]].round().clamp(-1, 1)),
    "no_noise": lambda s: replace(s, outcome=s.arm * s.design[:, 2] ** 2),
    "one_arm": lambda s: replace(s, arm=s.arm * 0 + 1),
    "an_arm_for_each_row": lambda s: replace(s, arm=torch.arange(len(s))),
    "one_success": lambda s: replace(s, outcome=(torch.arange(len(s)) == 7).double()),
    "huge_outcomes": lambda s: replace(s, outcome=1e15 + 1e12 * s.outcome),
    "tiny_weights": lambda s: replace(s, weight=s.weight * 1e-4),
    "a_batch_for_each_row": lambda s: replace(s, batch=2 * torch.arange(len(s))),
    "more_features_than_rows": lambda s: replace(s, design=normal(seeded(1), len(s), 400)),
}


@pytest.mark.parametrize("spoil", AWKWARD.values(), ids=AWKWARD)
def test_awkward_samples_give_finite_columns_or_none(spoil):
    sample = spoil(sample_of(GAINS["u_shape"], size=300, shared=GAINS["u_shape"]))
    basis = learn_curves(sample, int(sample.arm.max()) + 1)
    assert basis is None or basis(sample.design).isfinite().all()


def test_a_sample_does_not_depend_on_how_rows_were_split():
    sample = sample_of(GAINS["band"], size=200)
    parts = [sample.subset(rows).lowest(50) for rows in torch.randperm(200).split([120, 10, 70])]
    assert torch.equal(joined(parts).lowest(50).design, sample.design[:50])


def test_many_categories_are_screened_without_error():
    """Neighbours then agree in most columns, which leaves their covariance mostly zeros."""
    for seed in range(40):
        generator, size = seeded(seed), 1000
        labels = [torch.randint(count, (size,), generator=generator) for count in (30, 3)]
        x = torch.cat([normal(generator, size, 8), *map(torch.nn.functional.one_hot, labels)], 1)
        sample = Rows.shuffled(with_constant(x), torch.arange(size) % 2, normal(generator, size))
        assert all(signs.p_value > 1e-5 for signs in screen(linear_residuals(sample)))

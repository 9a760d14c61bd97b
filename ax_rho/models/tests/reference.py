"""Slow, dense answers that share no code with the package."""

import torch

from ax_rho.models.hierarchical import fit
from ax_rho.models.statistics import combine, summarise

F64 = torch.float64


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def normal(generator, *shape):
    return torch.randn(*shape, generator=generator, dtype=F64)


def random_design(generator, n_units, n_features):
    return torch.cat([torch.ones(n_units, 1, dtype=F64), normal(generator, n_units, n_features)], 1)


def random_batches(seed, n_arms=4, n_features=2, n_units=80, n_batches=3, effect=0.2):
    generator = seeded(seed)
    truth = effect * normal(generator, n_arms, n_features + 1)
    batches = []
    for number in range(n_batches):
        design = random_design(generator, n_units, n_features)
        arm = torch.randint(n_arms, (n_units,), generator=generator)
        outcome = (design * truth[arm]).sum(1) + 0.3 * number + normal(generator, n_units)
        batches.append((design, arm, outcome))
    return batches


def statistics_of(batches, n_arms):
    return combine([summarise(*batch, n_arms) for batch in batches])


def random_posterior(seed, n_arms=4, **options):
    return fit(statistics_of(random_batches(seed, n_arms, **options), n_arms))


def dense_covariance(posterior):
    shared = posterior.shared.flatten(0, 1)
    return torch.block_diag(*(posterior.own @ posterior.own.mT)) + shared @ shared.T


def plan_value(posterior, design, units, probabilities, targets, draws):
    """E max of the final posterior means, from full matrices; draws are (targets, arms, S)."""
    n_arms, width = posterior.mean.shape
    level = torch.zeros(n_arms, width, dtype=F64)
    level[:, 0] = 1
    now = dense_covariance(posterior) + posterior.batch_variance * level.flatten().outer(
        level.flatten()
    )
    grams = torch.einsum("n,nk,ni,nj->kij", units, probabilities, design, design)
    information = torch.block_diag(*(grams / posterior.noise_variance[:, None, None]))
    later = torch.linalg.solve(torch.eye(len(now), dtype=F64) + now @ information, now)
    change = (now - later).view(n_arms, width, n_arms, width)
    joint = torch.einsum("ni,aibj,nj->nab", targets, change, targets)
    eye = torch.eye(n_arms, dtype=F64)
    joint = (eye - 1 / n_arms) @ joint @ (eye - 1 / n_arms)
    joint = (joint + joint.mT) / 2 + joint.detach().abs().max() * (1 + 1e-9 * eye)
    shift, mean = torch.linalg.cholesky(joint) @ draws, (targets @ posterior.mean.T)[..., None]
    return ((mean + shift).amax(1).mean() + (mean - shift).amax(1).mean()) / 2

"""The distance between people under which their outcomes are likeliest."""

import math

import torch
from torch import Tensor

from ax_rho.core.curves.basis import matern
from ax_rho.core.curves.residuals import Residuals
from ax_rho.core.curves.screen import USUAL_LENGTHSCALE
from ax_rho.core.linalg import identity_like

LANDMARKS, STEPS = 48, 5
# The parameters are each feature's log relevance, then these three, with normal priors:
# the power to which the local spread is divided out; the log lengthscale; the log ratio of the
# curves' variance to the noise's.
PRIOR_MEAN = (0.8, math.log(USUAL_LENGTHSCALE), math.log(0.2))
PRIOR_SD = (0.4, 0.5, 2.0)
FIRST_STRIDE, FIRST_STRIDES = 0.4, (0.2, 0.4, 1.0)
# Log relevances follow Student's law about their median: most are alike, and a few may be far out.
RELEVANCE_SCALE, RELEVANCE_TAIL = 0.7, 2.5


class _Evidence:
    """Log marginal likelihood and prior of the parameters, for a Gaussian process in each arm."""

    def __init__(self, rows: Residuals) -> None:
        self.rows, self.local = rows, rows.local_spread
        self.covariance = rows.features.T @ rows.features / len(rows.features)

    def metric(self, parameters: Tensor) -> Tensor:
        (values, vectors), (power, log_lengthscale, _) = self.local, parameters[-3:]
        metric = (vectors * values ** (-power / 2)) @ vectors.T * parameters[:-3].exp()
        spread = (self.covariance @ metric * metric).sum().sqrt()
        return metric / (spread * log_lengthscale.exp())

    def landmarks(self, parameters: Tensor) -> Tensor:
        return self.rows.landmarks(self.metric(parameters), LANDMARKS, passes=1)

    def __call__(self, parameters: Tensor, landmarks: Tensor) -> Tensor:
        """`-n/2 log(1 - s b' A^-1 b / r'r) - 1/2 log |A|`, with `A = I + s F'F` and `b = F'r`."""
        rows, metric = self.rows, self.metric(parameters)
        placed, total = landmarks @ metric, rows.weight.sum()
        inner = matern(placed, placed)
        root = torch.linalg.cholesky(inner + 1e-3 * identity_like(inner))
        mixing = torch.linalg.solve_triangular(root, identity_like(root), upper=False).T
        columns = matern(rows.features @ metric, placed) @ mixing
        sums = rows.gram(torch.cat([columns, rows.residual[:, None]], 1)).double()
        gram, moment = sums[:, :-1, :-1], sums[:, :-1, -1:]
        ratio = parameters[-1].exp() * total / (gram.diagonal(dim1=1, dim2=2).sum() + 1e-3 * total)
        factor = torch.linalg.cholesky_ex(ratio * gram + identity_like(gram)).L
        explained = (
            ratio * torch.linalg.solve_triangular(factor, moment, upper=False).square().sum()
        )
        fit = -total / 2 * (1 - explained / sums[:, -1, -1].sum()).clamp_min(1e-6).log()
        return fit - factor.diagonal(dim1=1, dim2=2).log().sum() + _log_prior(parameters)


def _log_prior(parameters: Tensor) -> Tensor:
    relevance, others = parameters[:-3], parameters[-3:]
    apart = (relevance - relevance.median().detach()) / RELEVANCE_SCALE
    standard = (others - torch.tensor(PRIOR_MEAN)) / torch.tensor(PRIOR_SD)
    return -RELEVANCE_TAIL * apart.square().log1p().sum() - standard.square().sum() / 2


def _start(evidence: _Evidence, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Equal relevance, or what the screen saw of single features if that is likelier."""
    seen = (signs + signs.median() + 3 / len(signs)).log() / 2
    seen = seen - seen.median()
    starts = [torch.cat([share * seen, torch.tensor(PRIOR_MEAN)]) for share in (0, 1)]
    placed = [(start, evidence.landmarks(start)) for start in starts[: 1 + bool(seen.any())]]
    if len(placed) == 1:
        return placed[0]
    return max(placed, key=lambda start: float(evidence(*start).nan_to_num(-math.inf)))


def learn_metric(rows: Residuals, signs: Tensor) -> tuple[Tensor, float]:
    """A map (n_features, n_features) to where the kernel's lengthscale is one.

    A few bounded gradient steps are enough, and they keep noise from being fitted.

    Args:
        rows: The residuals to explain.
        signs: The screen's evidence for each feature, (n_features,).

    Returns:
        The map, and the ratio of the curves' variance to the noise's.
    """
    evidence = _Evidence(rows)
    parameters, landmarks = _start(evidence, signs)
    stride = torch.tensor([FIRST_STRIDE] * len(signs) + list(FIRST_STRIDES))
    last, best, best_value = torch.zeros_like(stride), parameters, -math.inf
    for steps_left in reversed(range(STEPS)):
        with torch.set_grad_enabled(steps_left > 0):
            at = parameters.clone().requires_grad_()
            value = evidence(at, landmarks)
        if value > best_value:
            best, best_value = parameters, float(value.detach())
        if steps_left:
            slope = torch.autograd.grad(value, at)[0].nan_to_num(0.0, 0.0, 0.0)
            stride = torch.where(slope * last < 0, stride / 2, stride * 1.1)
            parameters, last = parameters + (slope / 4).clamp(-stride, stride), slope
    return evidence.metric(best), float(best[-1].exp())

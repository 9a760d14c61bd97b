"""The distance between people under which their outcomes are likeliest."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.linalg import identity_like
from ax_rho.models.curves.basis import whitening
from ax_rho.models.curves.kernel_sums import kernel_sums
from ax_rho.models.curves.residuals import Residuals
from ax_rho.models.curves.screen import USUAL_LENGTHSCALE

LANDMARKS, FEWEST_STEPS, MOST_STEPS = 48, 4, 15
# The parameters are each feature's log relevance, then these four, with normal priors: the power
# to which the local spread is divided out; the log lengthscale; the log weight of the straight
# lines' predictions, if they are used; the log ratio of the curves' variance to the noise's.
PRIOR_MEAN = (0.8, math.log(USUAL_LENGTHSCALE), 0.0, math.log(0.2))
PRIOR_SD = (0.4, 0.5, 1.0, 2.0)
FIRST_STRIDE, FIRST_STRIDES = 0.4, (0.2, 0.4, 0.4, 1.0)
# A start for an outcome that is mostly a function of those predictions, as a logistic rate is.
MOSTLY_LINES = (0.8, 1.0, 0.3, math.log(0.2))
# The lines were fitted to the same rows. This is taken off the evidence for each of their slopes.
SLOPE_PENALTY = 1.0
# Log relevances follow Student's law about their median: most are alike, and a few may be far out.
RELEVANCE_SCALE, RELEVANCE_TAIL = 0.7, 2.5


@dataclass(frozen=True)
class _Evidence:
    """Log marginal likelihood and prior of the parameters, for a Gaussian process in each arm."""

    rows: Residuals
    covariance: Tensor  # of the features
    lines: Tensor  # (n_features, n_lines or 0): slopes whose predictions count in the distance

    def metric(self, parameters: Tensor) -> Tensor:
        values, vectors = self.rows.local_spread
        power, log_lengthscale, log_weight, _ = parameters[-4:]
        metric = (vectors * values ** (-power / 2)) @ vectors.T * parameters[:-4].exp()
        metric = metric / (self.spread(metric) * log_lengthscale.exp())
        if self.lines.numel():
            return torch.cat([metric, self.lines * (log_weight.exp() / self.spread(self.lines))], 1)
        return metric

    def spread(self, directions: Tensor) -> Tensor:
        return (self.covariance @ directions * directions).sum().clamp_min(1e-20).sqrt()

    def __call__(self, parameters: Tensor, landmarks: Tensor) -> Tensor:
        """`-n/2 log(1 - s b' A^-1 b / r'r) - 1/2 log |A|`, with `A = I + s F'F` and `b = F'r`."""
        rows, metric = self.rows, self.metric(parameters)
        placed, total = landmarks @ metric, rows.weight.sum()
        sums = kernel_sums(rows, metric, placed, whitening(placed, 1e-3)).double()
        gram, moment = sums[:, :-1, :-1], sums[:, :-1, -1:]
        ratio = parameters[-1].exp() * total / (gram.diagonal(0, 1, 2).sum() + 1e-3 * total)
        factor = torch.linalg.cholesky_ex(ratio * gram + identity_like(gram)).L
        explained = torch.linalg.solve_triangular(factor, moment, upper=False).square().sum()
        fit = -total / 2 * (1 - ratio * explained / sums[:, -1, -1].sum()).clamp_min(1e-6).log()
        penalty = factor.diagonal(0, 1, 2).log().sum() + SLOPE_PENALTY * self.lines.numel()
        return fit - penalty + _log_prior(parameters)


def _log_prior(parameters: Tensor) -> Tensor:
    relevance, others = parameters[:-4], parameters[-4:]
    apart = (relevance - relevance.median().detach()) / RELEVANCE_SCALE
    standard = (others - others.new_tensor(PRIOR_MEAN)) / others.new_tensor(PRIOR_SD)
    return -RELEVANCE_TAIL * apart.square().log1p().sum() - standard.square().sum() / 2


class _Guess(NamedTuple):
    evidence: _Evidence
    parameters: Tensor
    landmarks: Tensor

    @classmethod
    def at(cls, evidence: _Evidence, relevance: Tensor, others: tuple[float, ...]) -> "_Guess":
        parameters = torch.cat([relevance, relevance.new_tensor(others)])
        landmarks = evidence.rows.landmarks(evidence.metric(parameters), LANDMARKS, passes=1)
        return cls(evidence, parameters, landmarks)

    def value(self) -> float:
        return float(self.evidence(self.parameters, self.landmarks).nan_to_num(-math.inf))


def _climbed(guess: _Guess) -> tuple[_Guess, float]:
    """A few bounded gradient steps, and more while two of them move the value more than noise can.

    Noise would give about a half for each parameter. A distance that is left unfinished spreads
    its curves over many more columns, which every later pass over people pays for.
    """
    evidence, parameters, landmarks = guess
    stride = parameters.new_tensor([FIRST_STRIDE] * (len(parameters) - 4) + list(FIRST_STRIDES))
    last, seen = torch.zeros_like(stride), [-math.inf]
    for step in range(MOST_STEPS + 1):
        with torch.enable_grad():
            value = evidence(at := parameters.clone().requires_grad_(), landmarks)
        if value > max(seen):
            guess = guess._replace(parameters=parameters)
        seen.append(float(value.detach().nan_to_num(-math.inf)))
        if step >= FEWEST_STEPS and not max(seen[-3:]) - min(seen[-3:]) > len(parameters) / 2:
            break
        slope = torch.autograd.grad(value, at)[0].nan_to_num(0.0, 0.0, 0.0)
        stride = torch.where(slope * last < 0, stride / 2, stride * 1.1)
        parameters, last = parameters + (slope / 4).clamp(-stride, stride), slope
    return guess, max(seen)


def learn_metric(rows: Residuals, signs: Tensor) -> tuple[Tensor, float]:
    """A map (n_features, n_directions) to where the kernel's lengthscale is one.

    The search starts from equal relevance, or from what the screen saw of single features.

    Args:
        rows: The residuals to explain.
        signs: The screen's evidence for each feature, (n_features,).

    Returns:
        The map, and the ratio of the curves' variance to the noise's.
    """
    covariance, lines = rows.features.T @ rows.features / len(rows.features), rows.arm_slopes.T
    plain = _Evidence(rows, covariance, lines[:, :0])
    seen = (signs + signs.median() + 3 / len(signs)).log() / 2
    seen = seen - seen.median()
    best = _Guess.at(plain, 0 * seen, PRIOR_MEAN)
    if seen.any():
        best = max(best, _Guess.at(plain, seen, PRIOR_MEAN), key=_Guess.value)
    best, value = _climbed(best)
    explained = plain.spread(lines) ** 2 * rows.weight.sum() / (len(rows.sizes) * rows.variance)
    if explained > 4 * SLOPE_PENALTY * lines.numel():
        bent = _Guess.at(replace(plain, lines=lines), 0 * seen, MOSTLY_LINES)
        if bent.value() > value:
            best, _ = _climbed(bent)
    return best.evidence.metric(best.parameters), float(best.parameters[-1].exp())

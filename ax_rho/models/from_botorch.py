"""Any BoTorch `Model` as the outcome model."""

from dataclasses import dataclass

import botorch.models
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models.model import Model
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from ax_rho.data.tables import codec
from ax_rho.models.belief import Observations
from ax_rho.models.observed_rows import Rows

# A posterior is joint over its points, so marginals are asked for this many at a time.
POINTS_AT_ONCE = 512


@dataclass(frozen=True)
class BoTorchModel:
    """An `OutcomeModel` made of a BoTorch `Model`. Subclass it, and define `build`.

    The model sees one point for each unit: an indicator for each arm, the encoded features, and
    the time of the unit's batch, from 0 to 1. Predictions are for the latest batch.
    examples/gaussian_process.py is a whole example.
    """

    def build(self, inputs: Tensor, outcomes: Tensor, weights: Tensor) -> Model:
        """Make and fit the model.

        Args:
            inputs: The points, (n_rows, n_inputs), in random order.
            outcomes: Their outcomes, (n_rows, 1).
            weights: How many units each row counts for, (n_rows, 1). It is 1 but for clusters,
                repeated people, discounted history and Ax's per-arm means.

        Returns:
            A fitted model with one output.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build.")

    def fit(self, observations: Observations, generator: torch.Generator) -> "_BoTorchBelief":
        rows = _shuffled(observations.rows())
        last = int(rows.batch_position.max())
        time = rows.batch_position.to(rows.design) / max(last, 1)
        inputs = _points(rows.design, rows.arm, rows.n_arms, time)
        with torch.random.fork_rng(), torch.enable_grad():  # BoTorch draws on the global seed.
            torch.manual_seed(generator.initial_seed())
            model = self.build(inputs, rows.outcome[:, None], rows.weight[:, None])
        return _BoTorchBelief(model.eval(), rows.n_arms, float(last > 0))


@codec.registered("StockGP")
@dataclass(frozen=True)
class StockGP(BoTorchModel):
    """One of the exact GPs in `botorch.models`, by name, with its default settings."""

    name: str

    def build(self, inputs: Tensor, outcomes: Tensor, weights: Tensor) -> Model:
        noise = None
        if (weights > 1).any():  # Rows that are means are known far better than single units.
            noise = (weights * (outcomes - outcomes.mean()) ** 2).sum() / weights.sum() / weights
        model = getattr(botorch.models, self.name)(inputs, outcomes, train_Yvar=noise)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return model


def _shuffled(rows: Rows) -> Rows:
    """The rows in an order that looks random, and does not depend on the one they came in."""
    values = torch.cat([rows.design, torch.stack([rows.arm, rows.batch, rows.outcome], 1)], 1)
    in_order = values.unique(dim=0, return_inverse=True)[1].argsort(stable=True)
    return rows.subset(
        in_order[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    )


def _points(design: Tensor, arm: Tensor, n_arms: int, time: Tensor) -> Tensor:
    indicators = torch.nn.functional.one_hot(arm, n_arms).to(design)
    return torch.cat([indicators, design[:, 1:], time[:, None]], 1)


@dataclass(frozen=True)
class _BoTorchBelief:
    model: Model
    n_arms: int
    now: float

    def _every_arm(self, design: Tensor) -> Tensor:
        arm = torch.arange(self.n_arms).repeat(len(design))
        rows = design.cpu().repeat_interleave(self.n_arms, 0)
        return _points(rows, arm, self.n_arms, torch.full_like(rows[:, 0], self.now))

    @torch.no_grad()
    def _marginals(self, design: Tensor, moment: str) -> Tensor:
        distinct, index = design.unique(dim=0, return_inverse=True)
        values = [design.new_zeros(0)]
        for block in distinct.split(max(1, POINTS_AT_ONCE // self.n_arms)) if len(design) else ():
            posterior = self.model.posterior(self._every_arm(block))
            # A fully Bayesian model gives its moments for each draw of its hyperparameters.
            found = getattr(posterior, f"mixture_{moment}", None)
            values.append(
                (getattr(posterior, moment) if found is None else found).flatten().to(design)
            )
        return torch.cat(values).view(-1, self.n_arms)[index]

    def predict(self, design: Tensor) -> Tensor:
        return self._marginals(design, "mean")

    def variance(self, design: Tensor) -> Tensor:
        return self._marginals(design, "variance")

    @torch.no_grad()
    def draw(self, design: Tensor, n_draws: int, generator: torch.Generator) -> Tensor:
        with torch.random.fork_rng():
            torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))
            drawn = self.model.posterior(self._every_arm(design)).rsample(torch.Size([n_draws]))
        drawn = drawn.view(n_draws, -1, len(design), self.n_arms).to(design)
        return drawn[torch.arange(n_draws), torch.arange(n_draws) % drawn.shape[1]]

"""The linear model's posterior as a BoTorch `Model`."""

from typing import Any

import pandas as pd
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors.gpytorch import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from ax_rho.core.posterior import Posterior
from ax_rho.tables.encoding import Encoding
from ax_rho.tables.frames import select


class ArmModel(Model):
    """The joint law of mean outcomes. A point is an arm's position, then the encoded features.

    `inputs` makes such points from a table of people.
    """

    def __init__(self, fitted: Posterior, encoding: Encoding, arm_names: tuple[str, ...]) -> None:
        super().__init__()
        self.fitted, self.encoding, self.arm_names = fitted, encoding, arm_names

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def inputs(self, people: pd.DataFrame) -> Tensor:
        """Every arm for every person, (n_people, n_arms, n_columns)."""
        features = [feature.name for feature in self.encoding.features]
        design = self.encoding.design(select(people, features, "The people table"))
        points = design[:, None].repeat(1, len(self.arm_names), 1)
        points[..., 0] = torch.arange(len(self.arm_names))
        return points.to(self.fitted.mean)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Any:
        fitted, arm = self.fitted, X[..., 0].round().long()
        rows = torch.cat([torch.ones_like(X[..., :1]), X[..., 1:]], -1).to(fitted.mean)
        own, shared = (
            (rows.unsqueeze(-2) @ part[arm]).squeeze(-2) for part in (fitted.own, fitted.shared)
        )
        covariance = own @ own.mT * (arm.unsqueeze(-1) == arm.unsqueeze(-2)) + shared @ shared.mT
        if isinstance(observation_noise, Tensor):
            covariance = covariance + torch.diag_embed(observation_noise.squeeze(-1).expand_as(arm))
        elif observation_noise:
            covariance = covariance + torch.diag_embed(fitted.noise_variance[arm])
        mean = (rows * fitted.mean[arm]).sum(-1)
        posterior = GPyTorchPosterior(MultivariateNormal(mean, to_linear_operator(covariance)))
        return posterior if posterior_transform is None else posterior_transform(posterior)

"""The experiment's belief as a BoTorch `Model`."""

from typing import Any

import pandas as pd
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors.gpytorch import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.frames import select
from ax_rho.models.belief import Belief, LinearBelief, under_arm


class ArmModel(Model):
    """The joint law of mean outcomes. A point is an arm's position, then the encoded features.

    `inputs` makes such points from a table of people.
    """

    def __init__(
        self, fitted: Belief, linear: LinearBelief, encoding: Encoding, arm_names: tuple[str, ...]
    ) -> None:
        super().__init__()
        self.fitted, self.linear = fitted, linear
        self.encoding, self.arm_names = encoding, arm_names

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
        return points.to(self.linear.posterior.mean)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Any:
        arm = X[..., 0].round().long()
        design = torch.cat([torch.ones_like(X[..., :1]), X[..., 1:]], -1).double()
        covariance = self.linear.covariance(design, arm)

        flat = under_arm(self.fitted, design.flatten(0, -2), arm.flatten())
        mean, variance = (moment.view(arm.shape) for moment in flat)
        if not isinstance(self.fitted, LinearBelief):
            # The summary supplies the correlations, and the model its own variances.
            scale = (variance / covariance.diagonal(0, -2, -1)).sqrt()
            covariance = covariance * scale.unsqueeze(-1) * scale.unsqueeze(-2)
        if isinstance(observation_noise, Tensor):
            covariance = covariance + torch.diag_embed(observation_noise.squeeze(-1).expand_as(arm))
        elif observation_noise:
            covariance = covariance + torch.diag_embed(self.linear.posterior.noise_variance[arm])
        posterior = GPyTorchPosterior(MultivariateNormal(mean, to_linear_operator(covariance)))
        return posterior if posterior_transform is None else posterior_transform(posterior)

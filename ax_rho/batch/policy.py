"""A batch's policy with its limits priced in. It applies to any people, without an experiment."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.allocators.interface import Policy, SoftmaxPolicy
from ax_rho.data.batches import FORMAT, Batch, BatchPart
from ax_rho.data.log import Log, each_part
from ax_rho.data.people import Group, People, PeopleReader
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import levels, select
from ax_rho.data.tables.rounding import Rounded
from ax_rho.data.tables.samples import FEWEST_PEOPLE
from ax_rho.errors import DamagedStateError, InputError, NewerFormatError, decoding
from ax_rho.files import write_json
from ax_rho.limits.budgets import Budget
from ax_rho.limits.shares import Floor, Prices, feasible_set, only_where_possible
from ax_rho.linalg import on_device


@codec.registered("BatchPolicy", budgets="caps")
@dataclass(frozen=True)
class BatchPolicy:
    """Each unit's probabilities as a function of its own row.

    On the batch that it was made for, it gives the logged probabilities. On other people,
    budgets and shares hold on average only.
    """

    arm_names: tuple[str, ...]
    arm_parameters: tuple[dict, ...]
    columns: tuple[str, ...]
    reader: PeopleReader
    policy: Policy
    reserve: Floor
    prices: Prices
    budgets: tuple[Budget, ...]
    offered: Tensor  # (n_arms,): the arms in use in this batch
    bits: int = 64  # that each probability is rounded to
    rare: tuple[Group, ...] = ()  # labels that too few people have for a file to name them

    def rounded(
        self, read: Callable[[], Iterable[Tensor]], n_units: int, device: torch.device
    ) -> Rounded:
        """The short form in which some blocks of probabilities are logged."""
        floor, _ = self.reserve.split(torch.ones_like(self.offered))
        return Rounded.of(read, n_units, floor[0].to(device), self.bits)

    def round_in_place(self, probabilities: Tensor) -> Rounded | None:
        """Round (n_units, n_arms) as they are logged, and return their short form, if any."""
        if self.bits == 64 or len(probabilities) == 0:
            return None
        rounded = self.rounded(lambda: [probabilities], len(probabilities), probabilities.device)
        rounded.table(out=probabilities)
        return rounded

    def scores(self, people: People, unpriced: Collection[str] = ()) -> Tensor:
        """Priced log weights (n_rows, n_arms), for people limited to the `offered` arms.

        The budgets named in `unpriced` are left for the caller to price afresh.
        """
        n_arms, n_columns = self.prices.linear.shape
        mask = None if people.mask is None else people.mask[:, :n_arms]
        policy = on_device(self.policy, people.design.device)  # It may have come from a file.
        scores = policy.log_weights(people.design[:, :n_columns], mask)
        return self.prices.charged(scores, people, self.budgets, unpriced)

    def applied(self, people: People) -> Tensor:
        """The people's probabilities, (n_rows, n_arms)."""
        people = only_where_possible(people, self.offered)
        return feasible_set(people, self.reserve).project(self.scores(people))

    def probabilities(self, units: pd.DataFrame) -> pd.DataFrame:
        """Apply the policy to some people.

        Args:
            units: The strategy's features, and any columns that its limits name.

        Returns:
            A row for each unit and a column for each arm name.

        Raises:
            InputError: If a column is missing or unreadable.

        Example:
            >>> client.get_policy(0).probabilities(new_people).iloc[0].round(2).tolist()
            [0.33, 0.33, 0.33]
        """
        frame = select(units, self.columns, "The units table")
        table = self.applied(self.reader.read(frame))
        self.round_in_place(table)
        return pd.DataFrame(table.cpu().numpy(), index=frame.index, columns=list(self.arm_names))

    @property
    def arms(self) -> pd.DataFrame:
        """Each arm's parameters, indexed by `arm_name`."""
        return pd.DataFrame(list(self.arm_parameters), pd.Index(self.arm_names, name="arm_name"))

    def save(self, filepath: str | os.PathLike[str]) -> None:
        """Write the policy as JSON. It holds coefficients and common labels, but nobody's row.

        Args:
            filepath: Where to write. A file already there is replaced in one step.

        Raises:
            InputError: If a release before 0.3.0 made the policy, and people could be read from it.

        Example:
            >>> client.get_policy().save("policy.json")
        """
        by_group = {g: price for g, price in self.prices.by_group.items() if g not in self.rare}
        text = codec.dumps(replace(self, prices=replace(self.prices, by_group=by_group), rare=()))
        old = [feature for feature in self.reader.encoding.features if feature.legacy]
        names_any = any(set(feature.factors) & set(self.rare) for feature in old)
        if names_any or (old and '"class":"Curves"' in text):
            raise InputError(
                "An earlier release made this policy, and single people's features could be read "
                "from it. Export the policy of a batch that is assigned from now on."
            )
        policy = json.loads(text)
        checksum = zlib.crc32(json.dumps(policy, separators=(",", ":"), sort_keys=True).encode())
        write_json({"format": FORMAT, "crc32": checksum, "policy": policy}, filepath)

    @staticmethod
    def load(filepath: str | os.PathLike[str]) -> "BatchPolicy":
        """Read a policy that `save` or `export_policy` wrote.

        Args:
            filepath: The file.

        Returns:
            The policy.

        Raises:
            DamagedStateError: If the file is cut or altered.
            NewerFormatError: If a later release wrote it.

        Example:
            >>> client.export_policy("policy.json")
            >>> BatchPolicy.load("policy.json").arms["email"].tolist()
            ['none', 'short', 'long']
        """
        source = f"the policy in {os.fspath(filepath)!r}"
        with open(filepath, encoding="utf-8-sig") as file, decoding(source):
            stored = json.load(file)
            if stored["format"] > FORMAT:
                raise NewerFormatError(f"Upgrade ax-rho to read {source}.")
            # Since format 2 the order of keys, which other tools may change, does not count.
            text = json.dumps(
                stored["policy"], separators=(",", ":"), sort_keys=stored["format"] > 1
            )
            if zlib.crc32(text.encode()) != stored["crc32"]:
                raise DamagedStateError(f"Cannot read {source}: it does not match its checksum.")
            return codec.loads(text)


def with_rare_labels(policy: BatchPolicy, log: Log, batch: Batch) -> BatchPolicy:
    """The policy, knowing which of its shares' groups, or of an old release's labels, are rare."""
    common = {factor for feature in log.encoding.features for factor in feature.factors}
    old = (f for f in policy.reader.encoding.features if f.legacy and not f.is_number)
    rare = [(f.name, x) for f in old for x in f.labels if x and (f.name, x) not in common]
    columns = {column for column, _ in policy.prices.by_group}

    def sizes(part: BatchPart) -> Counter[Group]:
        found: Counter[Group] = Counter()
        for name in columns:
            codes, labels = levels(part.units[name])
            found.update({(name, x): n for x, n in zip(labels, np.bincount(codes), strict=True)})
        return found

    size = sum(each_part(sizes, batch.parts if columns else []), Counter())
    rare += [group for group in policy.prices.by_group if size[group] < FEWEST_PEOPLE]
    return replace(policy, rare=tuple(dict.fromkeys(rare)))


def fixed_shares(weights: Tensor) -> Policy:
    """The policy of a generator that gives arm weights (n_arms,)."""
    return SoftmaxPolicy(weights.clamp_min(torch.finfo(weights.dtype).tiny).log()[:, None, None])

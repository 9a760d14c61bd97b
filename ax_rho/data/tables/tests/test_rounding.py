from fractions import Fraction

import pytest
import torch

from ax_rho.data.tables import codec
from ax_rho.data.tables.rounding import Rounded


def table(floor, n_units=3000):
    generator = torch.Generator().manual_seed(0)
    scores = 30 * torch.randn(n_units, len(floor), generator=generator, dtype=torch.float64)
    allowed = torch.rand(scores.shape, generator=generator) < 0.8
    allowed[:, 0] = True
    reserved = floor * allowed
    return reserved + (1 - reserved.sum(1, True)) * scores.where(allowed, -torch.inf).softmax(1)


@pytest.mark.parametrize(("bits", "relative", "absolute"), [(16, 1e-3, 1e-11), (32, 2e-7, 2e-9)])
@pytest.mark.parametrize("share", [0.0, 0.1, 1.0])
def test_rounding_keeps_zeros_positives_floors_and_sums(bits, relative, absolute, share):
    floor = torch.full((70,), share / 70, dtype=torch.float64)
    exact = table(floor)
    rounded = Rounded.of(lambda: exact.split(700), len(exact), floor, bits)
    drawn_from = rounded.table()
    assert rounded.weights.element_size() == bits // 8
    assert torch.equal(torch.cat([rows for (rows,) in rounded.blocks()]), drawn_from)
    assert torch.equal(rounded[torch.tensor([7])].table(), drawn_from[7:8])
    assert torch.equal(drawn_from > 0, exact > 0)
    assert (drawn_from - floor)[exact > 0].min() > -1e-15
    assert (drawn_from.sum(1) - 1).abs().max() < 1e-14
    torch.testing.assert_close(drawn_from, exact, rtol=relative, atol=absolute)


def test_a_floor_that_was_given_up_is_not_put_back():
    exact = table(torch.zeros(5, dtype=torch.float64))
    rounded = Rounded.of(lambda: [exact], len(exact), torch.full((5,), 0.1).double(), 32)
    torch.testing.assert_close(rounded.table(), exact, rtol=0, atol=1e-8)


def test_the_stored_form_means_what_it_always_will():
    weights = torch.tensor([[3.0, 0.5, -1, 0]], dtype=torch.float16)
    base = torch.tensor([0.125, 0.0, 0.25, 0.0625], dtype=torch.float64)
    step = float(Fraction(13, 16) / Fraction(7, 2))
    assert Rounded(base, weights).table().tolist() == [[3 * step + 0.125, step / 2, 0, 0.0625]]


def test_a_long_table_is_compressed_in_frames():
    values = torch.arange(1_500_000) % 7
    blob = codec.pack_tensor(values)
    assert blob["zstd"] and torch.equal(codec.unpack_tensor(blob), values)

import pytest
import torch

from ax_rho.linalg import RepeatedRows, quadratic_form, weighted_gram


@pytest.mark.parametrize("n_rows", [5, 200])
@pytest.mark.parametrize(
    ("n_arms", "width"), [(3, 1), (9, 4), (4, 6), (4, 8), (2, 9), (9, 5), (3, 37)]
)
def test_forms_and_grams_are_their_plain_sums_at_every_shape(n_rows, n_arms, width):
    generator = torch.Generator().manual_seed(0)
    design, weights, matrices = (
        torch.randn(3, *shape, generator=generator, dtype=torch.float64)
        for shape in ((n_rows, width), (n_rows, n_arms), (n_arms, width, width))
    )
    forms = torch.einsum("rni,raij,rnj->rna", design, matrices, design)
    grams = torch.einsum("rna,rni,rnj->raij", weights, design, design)
    torch.testing.assert_close(quadratic_form(design, matrices), forms)
    torch.testing.assert_close(weighted_gram(design, weights), grams)

    some = torch.tensor([2, 0])
    rows = RepeatedRows(design, n_arms).narrowed(some)
    torch.testing.assert_close(rows.quadratic_form(matrices[some]), forms[some])
    torch.testing.assert_close(rows.weighted_gram(weights[some]), grams[some])

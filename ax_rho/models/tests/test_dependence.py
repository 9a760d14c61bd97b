import numpy as np

from ax_rho.data.dependence import evened


def test_a_new_pair_counts_for_more_but_a_rare_visitor_does_not():
    # People 0 and 1 came twice before, of whom 0 had this arm. People 2 and 3 are new.
    weight, arm = np.array([0.1, 0.7, 1.0, 1.0, 0.3]), np.array([0, 0, 0, 0, 1])
    found = evened(weight, arm, np.arange(5), np.array([1, 0, 4, 0, 1]))
    np.testing.assert_allclose(found, [0.55, 0.85, 0.7, 0.7, 0.3])

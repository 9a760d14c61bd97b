from dataclasses import replace

import torch

from ax_rho.core.low_rank.tests.problems import low_rank_matrix, observe, randn, seeded


def resampled():
    generator = seeded()
    people = observe(generator, low_rank_matrix(generator), 100)
    return people, people.subset(torch.arange(700) % 100)


def test_copies_of_a_row_count_once():
    people, rows = resampled()
    assert torch.equal(rows.without_copies().outcome, people.outcome)


def test_the_same_features_on_another_arm_are_not_a_copy():
    _, rows = resampled()
    assert len(replace(rows, arm=torch.arange(700) // 350).without_copies()) == 200


def test_people_with_the_same_features_and_their_own_noise_all_count():
    _, rows = resampled()
    noisy = replace(rows, outcome=rows.outcome + randn(seeded(), 700))
    assert len(noisy.without_copies()) == 700


def test_rare_outcomes_that_agree_by_chance_all_count():
    people, _ = resampled()
    rows = people.subset(torch.arange(150) % 100)
    assert len(replace(rows, outcome=(torch.arange(150) == 70).double()).without_copies()) == 150

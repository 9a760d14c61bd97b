"""Tries to read people back from every file that is meant to be passed on."""

import html
import re
from dataclasses import fields, is_dataclass

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from botorch.models import SingleTaskGP
from onnx import numpy_helper
from plotly.offline import get_plotlyjs

from ax_rho import BatchPolicy, InputError, Share, top_two_strategy
from ax_rho.analysis.export.spelling import pattern_of
from ax_rho.batch.policy import with_rare_labels
from ax_rho.data.tables import codec
from ax_rho.models.curves.basis import Curves
from ax_rho.models.summary import BumpBasis
from integration_tests.helpers import new_client

N_PEOPLE, N_WEEKS = 300, 8
NUMBERS = ["age", "bmi", "salary"]
RARE = {"jane-roe-law": [7], "nine-of-us": range(20, 29), "lone-island": [8]}


def panel():
    """People whose numbers are their own. Rare labels come to many rows, week after week."""
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {
            "unit_id": [f"person-{number}" for number in range(N_PEOPLE)],
            "age": rng.uniform(18, 80, N_PEOPLE).round(3),
            "bmi": rng.normal(27, 4, N_PEOPLE).round(3),
            "salary": rng.lognormal(11, 1.2, N_PEOPLE).round(2),
            "employer": rng.choice(["acme", "globex"], N_PEOPLE).astype(object),
            "region": rng.choice(["north", "south"], N_PEOPLE).astype(object),
        }
    )
    people[["age", "bmi"]] += 0.0007  # Else a percentage in the report may equal one by chance.
    people.loc[0, "salary"] = 987654321012.25
    for label, rows in RARE.items():
        people.loc[rows, "region" if "island" in label else "employer"] = label
    return people


def after_weeks(people, n_weeks, **options):
    rng, strategy = np.random.default_rng(1), top_two_strategy(**options)
    client = new_client(strategy, "AB", status_quo="A")
    gain = np.where(people["age"].between(35, 55), 2, -2) + (people["employer"] == "acme")
    gain[people["employer"].isin(RARE)] = 9
    outcomes = []
    for _ in range(n_weeks):
        batch = client.get_next_batch(people)
        outcomes.append(np.exp(rng.normal(size=len(people))) + (batch["arm"] == "B") * (gain + 2))
        outcomes[-1] = outcomes[-1] + (batch["arm"] == "A") * 2
        client.attach_outcomes(batch.assign(y=outcomes[-1]))
    client.get_next_batch(people)
    return client, np.concatenate(outcomes)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    people, folder = panel(), tmp_path_factory.mktemp("exports")
    shares = [Share("B", most=0.4, within="region"), Share("A", most=0.7, within="region")]
    client, outcomes = after_weeks(people, N_WEEKS, features=[*NUMBERS, "employer"], shares=shares)
    client.export_policy(folder / "policy.json")
    client.export_recommendation(folder / "policy.onnx")
    client.export_recommendation(folder / "policy.sql", tree_depth=6)
    client.write_report(folder / "report.html")
    return client, people, outcomes, folder


def parts_of(value):
    """Every object inside a policy."""
    yield value
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from parts_of(item)


def text_of(path):
    text = path.read_bytes().decode("utf-8", "ignore").replace(get_plotlyjs(), "")
    return html.unescape(text).lower()


def tensors_in(path):
    graph = onnx.load(path).graph
    held = [attribute.t for node in graph.node for attribute in node.attribute if attribute.t.dims]
    arrays = map(numpy_helper.to_array, [*graph.initializer, *held])
    return [array.astype(float) for array in arrays if array.dtype.kind == "f"]


def numbers_in(path):
    if path.suffix == ".onnx":
        return np.concatenate([array.ravel() for array in tensors_in(path)])
    if path.suffix == ".json":
        held = (p for p in parts_of(BatchPolicy.load(path)) if isinstance(p, float | torch.Tensor))
        return np.concatenate([np.ravel(part).astype(float) for part in held])
    found = re.findall(r"\d+(?:,\d{3})*\.?\d*", text_of(path))
    return np.array([float(text.replace(",", "")) for text in found])


FILES = ["policy.json", "policy.onnx", "policy.sql", "report.html"]


@pytest.mark.parametrize("name", FILES)
def test_no_file_holds_an_id_a_rare_label_or_one_persons_number(exported, name):
    _, people, outcomes, folder = exported
    text = text_of(folder / name)
    assert any(word in text for word in ("acme", pattern_of("acme"), '"age" <= '))
    secrets = ["person-", ".py", *RARE, *map(pattern_of, RARE)]
    assert [secret for secret in secrets if secret in text] == []
    own = np.r_[people[NUMBERS].to_numpy().ravel(), np.sort(outcomes)[-10:]]
    # As near as float32 would keep them. Of 10,000 numbers, few are as large as an age.
    found = np.isclose(abs(numbers_in(folder / name))[:, None], own, rtol=1e-7, atol=0).any(0)
    assert own[found].tolist() == []


def n_read_back(points, client, people):
    """How many people have a point of the design within a hundredth of each number's spread."""
    encoding = client._snapshot().encoding
    columns = [encoding.labels.index(name) for name in NUMBERS]
    apart = (points[:, None, columns] - encoding.design(people)[:, columns]).abs()
    return int((apart < 0.01).all(-1).any(0).sum())


def test_landmarks_lead_back_to_nobody(exported):
    client, people, _, folder = exported
    found = [p for p in parts_of(BatchPolicy.load(folder / "policy.json")) if isinstance(p, Curves)]
    assert found
    design = client._snapshot().encoding.design(people)
    for curves in found:
        landmarks, metric = curves.landmarks.double(), curves.metric.double()
        assert n_read_back(landmarks @ metric.pinverse() + curves.centre, client, people) == 0
        # One person's would lie on them, where ten people's mean has several about as near.
        nearest = torch.cdist(landmarks, (design[:, : len(metric)] - curves.centre) @ metric)
        first, second = nearest.topk(2, largest=False).values.T
        assert (first / second).median() > 0.5


def test_another_models_summary_leads_back_to_nobody(tmp_path):
    people = panel()[:60]
    client, _ = after_weeks(people, 1, features=NUMBERS, model=SingleTaskGP)
    client.export_policy(tmp_path / "policy.json")
    held = parts_of(BatchPolicy.load(tmp_path / "policy.json"))
    centres = torch.cat([part.centres for part in held if isinstance(part, BumpBasis)])
    assert n_read_back(centres, client, people) == 0


def as_query(words):
    """A group as the report writes it, for `DataFrame.query`."""
    name, _, group = words.strip().replace(" = ", " ").partition(" ")
    if name not in NUMBERS:
        return "age > 0" if name == "everyone" else f"{name} == {group!r}"
    ends = group.replace("over", ">").replace("up to", "<=").split(", ")
    return " and ".join(f"{name} {end.replace(',', '')}" for end in ends)


def test_every_group_that_is_shown_has_ten_people(exported):
    client, people, *_ = exported
    cards = {c.title: c.df for g in client.compute_analyses(display=False) for c in g.flatten()}
    for title, column in [("Who responds", "group"), ("Who gets which arm", "segment")]:
        names = cards[title].get("feature", "") + " " + cards[title][column]
        assert min(len(people.query(as_query(words))) for words in names) >= 10
    deep = client.estimate_policy_value(tree_depth=6).tree
    assert (deep["share"] * len(people)).round().min() >= 10


def test_a_saved_policy_differs_only_for_those_with_a_rare_label(exported):
    client, people, _, folder = exported
    policy = client.get_policy()
    assert ("region", "lone-island") in policy.prices.by_group
    saved = BatchPolicy.load(folder / "policy.json").probabilities(people)
    differs = (saved - policy.probabilities(people)).abs().max(axis=1) > 1e-3
    assert people["region"][differs].tolist() == ["lone-island"]


def test_an_earlier_releases_policy_is_refused_if_it_has_curves_or_rare_labels(exported, tmp_path):
    client, path = exported[0], tmp_path / "policy.json"

    def as_of_old(trial_index, label):
        text = codec.dumps(client.get_policy(trial_index)).replace("globex", label)
        old = codec.loads(text.replace('"legacy":false', '"legacy":true'))
        return with_rare_labels(old, snapshot := client._snapshot(), snapshot.batch(trial_index))

    for policy in (as_of_old(N_WEEKS, "globex"), as_of_old(0, "jane-roe-law")):
        with pytest.raises(InputError, match="earlier release"):
            policy.save(path)
    assert not path.exists()
    as_of_old(0, "globex").save(path)
    assert "globex" in path.read_text()

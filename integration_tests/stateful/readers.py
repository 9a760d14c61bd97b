"""Calls that only read. Each takes the client and the run, and returns what is to be compared."""

import onnxruntime
from ax.exceptions.core import DataRequiredError

from ax_rho import BatchPolicy, InfeasibleLimits, InputError
from integration_tests.stateful import promises

# Once there is a batch, these are the only reasons that a reader may give for not answering.
EXCUSES = (DataRequiredError, InfeasibleLimits)


def read(name, client, run):
    try:
        return (QUICK | SLOW)[name](client, run)
    except InputError as error:
        if " yet" in str(error):  # The results say in this way too that it is too early.
            raise DataRequiredError(str(error)) from error
        raise


def recommend(client, run):
    people = run.people(range(60))
    table = client.recommend(people)
    promises.check_recommendation(run, people.assign(t=table["t"]))
    return table


def exported_policy(client, run):
    if run.pieces and run.pieces[-1].from_log:
        return None
    client.export_policy(path := run.new_path("json"))
    return BatchPolicy.load(path).probabilities(run.people(range(10)))


def exported_recommendation(client, run):
    client.export_recommendation(path := run.new_path("onnx"))
    session, people = onnxruntime.InferenceSession(str(path)), run.people(range(60))
    feed = {
        x.name: people[x.name].to_numpy(float)
        if x.type == "tensor(double)"
        else people[x.name].astype("string").fillna("").to_numpy(object)
        for x in session.get_inputs()
    }
    return session.run(None, feed)[0].tolist()


def exported_log(client, run):
    client.export_log(run.new_path("parquet"))


def report(client, run):
    cards = [leaf for card in client.compute_analyses(display=False) for leaf in card.flatten()]
    failed = [card.subtitle for card in cards if type(card).__name__ == "ErrorAnalysisCard"]
    assert not failed, f"a card failed: {failed[0][:200]}"
    return [card.title for card in cards]


def written_report(client, run):
    client.write_report(run.new_path("html"))


QUICK = {
    "recommend": recommend,
    "best": lambda client, run: client.get_best_parameterization(),
    "best_arms": lambda client, run: client.get_best_arms(2),
    "effects": lambda client, run: client.estimate_effects(),
    "effects_by": lambda client, run: client.estimate_effects(
        by=run.group_column, always_valid=True
    ),
    "pools": lambda client, run: client.estimate_effects(pools={"new": ["B", "C"]}),
    "person_effects": lambda client, run: client.predict_effects(run.people(range(10))),
    "winner": lambda client, run: client.estimate_winner(),
    "plans": lambda client, run: client.get_plans().drop(columns="seconds", errors="ignore"),
    "probabilities": lambda client, run: client.get_probabilities().to_numpy(),
    "log": lambda client, run: client.get_log().drop(columns="unit_id").astype("str"),
    "model": lambda client, run: client.get_model().num_outputs,
    "predict": lambda client, run: client.predict([{"t": "A"}, {"t": "C"}]),
    "exported_policy": exported_policy,
    "exported_log": exported_log,
}

# These are drawn less often.
SLOW = {
    "exported_recommendation": exported_recommendation,
    "policy_value": lambda client, run: client.estimate_policy_value().table,
    "gain_curve": lambda client, run: client.estimate_gain_curve().table,
    "stopping": lambda client, run: client.get_stopping_summary().arms,
    "summarize": lambda client, run: client.summarize(),
    "report": report,
    "written_report": written_report,
}

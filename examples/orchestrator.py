"""Ax's `Orchestrator` runs RHO, with a runner for the units and a metric for their outcomes."""

from ax.orchestration.orchestrator import Orchestrator
from ax.orchestration.orchestrator_options import OrchestratorOptions, TrialType
from simulated import EMAIL, customers, visits

from ax_rho import BatchClient, UnitMetric, UnitRunner, rho_strategy


class Mailer(UnitRunner):
    def get_units(self, batch_number):
        return customers(batch_number)

    def deliver(self, trial, assignment):
        print(f"Sending batch {trial.index}:", assignment["email"].value_counts().to_dict())


class Visits(UnitMetric):
    def get_outcomes(self, trial, assignment):
        return assignment.assign(visit=visits(assignment))


client, strategy = BatchClient(random_seed=0), rho_strategy(batches=3, features=["age"])
client.configure_experiment(parameters=[EMAIL])
client.configure_optimization(objective="visit")
client.configure_runner(Mailer())
client.configure_metrics([Visits("visit")])
client.set_generation_strategy(strategy)

options = OrchestratorOptions(trial_type=TrialType.BATCH_TRIAL, min_seconds_before_poll=0)
Orchestrator(client.experiment, strategy, options).run_n_trials(max_trials=100)  # Stops at 3.
print("Best single arm:", client.get_best_parameterization()[0]["email"])

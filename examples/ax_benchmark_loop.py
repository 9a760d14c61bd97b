"""`ax.benchmark` scores RHO on Ax's own bandit problem, where arm 0 is the best."""

from ax.benchmark.benchmark import benchmark_replication
from ax.benchmark.benchmark_method import BenchmarkMethod
from ax.benchmark.problems.synthetic.bandit import get_bandit_problem

from ax_rho import rho_strategy

method = BenchmarkMethod(generation_strategy=rho_strategy(batches=3), batch_size=None)
result = benchmark_replication(get_bandit_problem(num_choices=30), method, seed=0)
print("Regret:", result.optimization_trace[-1])

"""Estimates and intervals that hold after adaptive assignment.

A *rule* says which arm a unit gets; a single arm is the simplest rule. `scores` turns logged rows
into evidence on each rule, and `estimator.estimate` reads that evidence twice, a piece at a time:
once for the estimates (`two_way`) and once for their covariance (`influence`).
"""

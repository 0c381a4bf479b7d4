"""Scores stance detection as SemEval-2016 does: the mean F1 of FAVOR and AGAINST. The rows are synthetic."""

import streammetrics as sm

target = ["FAVOR", "AGAINST", "AGAINST", "NONE", "FAVOR", "AGAINST", "NONE", "AGAINST"]
predicted = ["FAVOR", "AGAINST", "NONE", "AGAINST", "FAVOR", "AGAINST", "NONE", "FAVOR"]

metric = sm.Multiclass(["AGAINST", "FAVOR", "NONE"])
metric.update(predicted, target)
result = metric.compute()

print(result)
# NONE is excluded from the mean, but a NONE row predicted as AGAINST still lowers the precision of AGAINST.
print(f"stance score: {result.f1(labels=['FAVOR', 'AGAINST']):.4f}")

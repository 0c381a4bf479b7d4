"""The immutable results that `compute()` returns, with their scores, intervals and reports."""

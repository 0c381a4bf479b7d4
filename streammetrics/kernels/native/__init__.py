"""Numba-compiled host code that the back ends share: the fast paths' entry point and its dependencies."""

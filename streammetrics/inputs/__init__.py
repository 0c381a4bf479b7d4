"""Converts and validates the arguments of `update()`, and dispatches them to a kernel."""

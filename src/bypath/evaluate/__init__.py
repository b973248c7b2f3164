"""Measuring a model on the engine: scores, tasks, speed and traces of its routing."""

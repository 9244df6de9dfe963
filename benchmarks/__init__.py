"""Measurements: speed (`python -m benchmarks`), verdicts, grading and precision."""

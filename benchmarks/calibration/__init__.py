"""Compares reported errors and intervals with the truth, by simulation: `python -m benchmarks calibration`."""

"""Side-by-side timings of asympt and its peers: `python -m benchmarks`."""

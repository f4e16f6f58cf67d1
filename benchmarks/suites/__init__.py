"""Each module has `run(options)`, which yields a `timing.Row` for each comparison."""

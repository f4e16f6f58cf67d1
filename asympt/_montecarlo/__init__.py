"""Monte Carlo studies: keys, blocks, workers and summaries."""

"""Parameter trees, data, row-wise derivatives, compilation and small numerical tools."""

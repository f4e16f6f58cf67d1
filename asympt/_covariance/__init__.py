"""Every variance, built from scores and a bread."""

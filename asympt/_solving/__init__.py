"""Problems, the solver and its verdicts."""

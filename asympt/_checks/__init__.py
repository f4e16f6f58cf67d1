"""What is checked on the user's data and at the estimate, because the solver cannot see it."""

"""Fitting: joins the solver to the covariances."""

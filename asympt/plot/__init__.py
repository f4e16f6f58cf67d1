"""Figures of finished results. Each function takes an `ax`, and returns the axes that it drew on."""

"""Rows: their values, their states, and what is independent among them."""

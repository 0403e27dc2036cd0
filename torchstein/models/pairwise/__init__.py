"""Families with fields at the sites and couplings between pairs of them."""

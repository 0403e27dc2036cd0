"""Fitting any model: losses, penalties, minimisers, and scores on held-out rows."""

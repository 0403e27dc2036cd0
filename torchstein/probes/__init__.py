"""Probes: statistics of a row, in families, that the test compares with the row's copies."""

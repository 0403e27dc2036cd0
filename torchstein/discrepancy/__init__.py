"""Stein discrepancies with a kernel on pairs of rows."""

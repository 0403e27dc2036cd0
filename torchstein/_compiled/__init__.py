"""Compiled loops for the CPU. Import them only when used: numba is slow to load."""

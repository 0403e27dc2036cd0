"""Tilts: β log base(x) plus extra terms. Tempered, refined and conditional models are all one."""

"""Markov random fields that are given by tables."""

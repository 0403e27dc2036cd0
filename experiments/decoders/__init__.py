"""The study of causal language models."""

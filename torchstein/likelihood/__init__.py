"""The log-likelihood: exact where the sums can be done, and bracketed by annealing elsewhere."""

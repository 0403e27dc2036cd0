"""Evidence too extreme for a bootstrap to rank, which gets a tail bound instead."""

"""Drawing rows, and the missing values of rows, by chains that are checked to have mixed."""

"""The ways to draw what the statistic would be if the hypothesis were true."""

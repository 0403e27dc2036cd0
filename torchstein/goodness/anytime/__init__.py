"""A test that may be read at any time: bets on the probes, and an assertion for test suites."""

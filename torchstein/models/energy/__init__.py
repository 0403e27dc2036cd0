"""Models around any network or function that gives each row an energy."""

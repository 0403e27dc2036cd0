"""The goodness-of-fit test: check, read, plan, draw and conclude."""

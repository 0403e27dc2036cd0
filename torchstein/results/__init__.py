"""What a test returns, and its words, pictures and pages."""

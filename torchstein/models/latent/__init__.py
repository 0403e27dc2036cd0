"""Items that are independent given a latent trait or class."""

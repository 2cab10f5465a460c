"""Measures what a node really uses. An agent imports this only once it has been asked."""

"""One adapter for each system. Each is imported only inside that system's own environment."""

"""What tools/check-gpu runs."""

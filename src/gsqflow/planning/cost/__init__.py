"""What a plan will take in time, memory and disk."""

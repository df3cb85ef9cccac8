"""What the commands other than `run` do. Each gathers plain data, and can print it."""

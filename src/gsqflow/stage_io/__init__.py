"""What the scripts in stages/ are given, and what several of them share."""

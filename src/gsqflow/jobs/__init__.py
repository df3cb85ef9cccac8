"""Running one job, in one process or in several."""

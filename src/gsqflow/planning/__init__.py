"""From a config to jobs, their keys and their costs. Free of torch."""

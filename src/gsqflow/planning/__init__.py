"""From a config to the jobs that still have to run. Free of torch."""

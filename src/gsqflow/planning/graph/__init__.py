"""Jobs and their keys. Each feature has a module, with its settings, stages and jobs."""

"""The config: its keys and defaults, and how files become one."""

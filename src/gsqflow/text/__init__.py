"""From files and data sets to windows of tokens."""

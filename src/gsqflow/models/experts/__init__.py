"""The routed experts of a mixture."""

"""What flows through a layer: its inputs on disk, and their statistics."""

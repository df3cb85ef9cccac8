"""What a layer's training minimizes, and where its data is kept."""

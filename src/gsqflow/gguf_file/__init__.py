"""llama.cpp's file format. `types`, `names` and `header` serve planning, and are free of torch."""

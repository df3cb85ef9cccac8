"""What training minimizes, with the data for it kept where a step gets it quickest."""

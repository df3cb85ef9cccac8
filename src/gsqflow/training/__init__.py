"""What all trainers share: the loop, its state, schedules, objectives and optimizers."""

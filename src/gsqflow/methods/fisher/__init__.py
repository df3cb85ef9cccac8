"""What each token of the calibration text does to the whole model's predictions."""

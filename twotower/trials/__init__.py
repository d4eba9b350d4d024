"""`twotower try`: settings of the model and its training, compared without releasing any."""

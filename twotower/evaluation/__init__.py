"""`twotower evaluate`: a release beside baselines and the user's current feed."""

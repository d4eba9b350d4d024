"""Model inputs from the company's own Feast repository. Only a spec that has some imports Feast."""

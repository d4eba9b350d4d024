"""What training reads, and how a market becomes that."""

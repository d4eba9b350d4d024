"""Computing features and writing them to Feast's online and offline stores."""

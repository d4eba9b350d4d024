"""From a user's files, as they were exported, to a clean `Dataset`."""

"""From a request to a feed, whichever way the request came in."""

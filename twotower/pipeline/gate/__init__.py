"""The statistics by which a challenger is judged, and the verdict."""

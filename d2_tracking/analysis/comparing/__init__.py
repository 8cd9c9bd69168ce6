"""`compare` and `d2-tracking compare`: which run is better, and how sure that is."""

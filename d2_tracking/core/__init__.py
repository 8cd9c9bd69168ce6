"""`Job` and its runs, the dispatcher of events, and the routing and naming of results."""

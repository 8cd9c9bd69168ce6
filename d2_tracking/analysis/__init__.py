"""Reading results back for comparison. Nothing here needs torch."""

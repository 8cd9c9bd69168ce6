"""What ranks tell each other outside collectives."""

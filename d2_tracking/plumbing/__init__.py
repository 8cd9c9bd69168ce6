"""Small tools that every layer uses. They need the standard library alone."""

"""`clipsieve review`: a page on which people look at a run's pairs and overrule it. `page/` runs in the browser."""

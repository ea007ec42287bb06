"""The run on one HTML page. Each module works out one section, and the template of the same name shows it."""

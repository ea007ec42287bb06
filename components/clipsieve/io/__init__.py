"""Files and URLs, archives, tables, arrays and images, with the limits on each. It knows nothing of pairs."""

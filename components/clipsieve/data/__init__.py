"""Part of the stored format of registered models: see `images`."""

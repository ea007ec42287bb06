"""open_clip models: finding them, splitting heads from backbones, encoding and export."""

"""The mathematics, on tensors: no files and no settings objects."""

"""The workdir: artifacts and their keys, locks, run receipts and clean-up."""

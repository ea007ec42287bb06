"""Distilling a pool into prototype pairs: finding them, drawing them, checking them and measuring their worth."""

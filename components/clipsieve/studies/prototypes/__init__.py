"""How well a small model learns from prototypes, beside other ways to pick as few pairs."""

"""Other libraries' models in, and ours out. Each result is checked against its source on sample inputs."""


class Unconvertible(Exception):
    """The other format cannot hold this model. The message is a clause about it, such as "it lacks a text tower"."""

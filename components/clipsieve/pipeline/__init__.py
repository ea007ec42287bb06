"""The graph, its settings, the artifact store and the local runner. Nothing here imports torch."""

"""The stages, the graph that joins them, and the runner that every orchestrator calls.

A stage's module holds its check, its key and its work, and ends with its `Definition`. Every run imports all of them,
so each imports torch and MLflow only inside the functions that do the work: a cached run is then spared their seconds.
"""

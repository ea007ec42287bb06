"""One module per stage of the graph. Each reads its inputs, calls methods and writes its outputs.

    run(job, out) -> Summary       write the stage's files into the empty folder `out`
    run_part(job, part, parts)     stages that fan out: do one share of the work ahead, for `run` to find in the store

MLflow records the numbers in the summary, every file under `out/log`, and `out/log/curves.csv` as metrics by `step`.
"""

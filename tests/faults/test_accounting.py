"""Whatever the pool and the selector, each pair that was read is kept or left out, once."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clipsieve
import toy


@pytest.mark.parametrize("method", ["coverage", "chips", "clip", "random"])
@settings(max_examples=5)
@given(st.integers(30, 90), st.integers(0, 5), st.integers(0, 5), st.integers(5, 100), st.integers(7, 40), st.randoms())
def test_read_is_kept_plus_left_out_in_any_order(
    tmp_path_factory, method, sound, broken, repeats, percent, per_shard, random
):
    folder = tmp_path_factory.mktemp("run")
    uids, image, text = toy.clustered_embeddings(sound + broken, seed=sound)
    image[sound:] = np.nan
    run = {"workdir": str(folder / "work"), "model.logit_scale": 20, "tracking.enabled": False, "score.methods": []}
    run |= {"select.method": method, "select.fraction": percent / 100}
    run |= {"target.path": toy.write_embeddings(folder / "target", *toy.clustered_embeddings(20, seed=0))}
    run |= {"pool.embeddings": "toy", "target.embeddings": "toy"}
    rows, subsets = [*range(sound + broken), *range(repeats)], []
    for name, size in (("a", len(rows)), ("b", per_shard)):
        pool = toy.write_embeddings(folder / name, [uids[it] for it in rows], image[rows], text[rows], size)
        results = clipsieve.run(run | {"pool.path": pool}, until="select")
        files = (("select", "subset"), ("select", "left_out"), ("embed", "skipped"))
        kept, *others = (
            pq.read_table(results[stage].path / f"{file}.parquet")["uid"].to_pylist() for stage, file in files
        )
        assert sorted([*kept, *others[0], *others[1]]) == sorted(uids[it] for it in rows)
        assert abs(len(kept) - sound * percent / 100) <= 0.5 + 1e-9
        subsets.append(kept)
        random.shuffle(rows)
    assert subsets[0] == subsets[1]

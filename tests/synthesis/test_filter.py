import numpy as np

import clipsieve
import toy
from clipsieve.synthesis.output import read_pairs


def test_the_cosine_filter_leaves_a_domain_that_the_model_is_weak_in(stored_run, tmp_path):
    uids, image, text = toy.clustered_embeddings(400, 1, topics=range(7))
    weak_uids, weak_image, weak_text = toy.clustered_embeddings(60, 2, topics=[7])
    pool = toy.write_embeddings(
        tmp_path / "p", uids + weak_uids, np.vstack([image, weak_image]), np.vstack([text, -weak_text])
    )
    settings = {"pool.path": pool, "hygiene.captions": False, "synthesize.pairs": 8, "synthesize.decoder": "nearest"}
    result = clipsieve.run(stored_run | settings, until="synthesize")["synthesize"]
    members = {uid for cell in read_pairs(result.path)["members"].to_pylist() for uid in cell}
    assert result.summary["left_out"]["low_cosine"] == 92 and len(members & set(weak_uids)) > 40

import re

import clipsieve
import toy


def test_the_report_counts_the_picks_that_only_fill_the_fraction(stored_run, tiny_siglip, tmp_path):
    uids, image, text = toy.clustered_embeddings(300, seed=1)
    image[:30], text[:30] = image[30:60], text[30:60]
    pool = toy.write_embeddings(tmp_path / "p", uids, image, text)
    settings = {"pool.path": pool, "select.fraction": 1, "hygiene.captions": False, "train.scope": "heads"}
    results = clipsieve.run(stored_run | settings | {"model.name": tiny_siglip}, until="report")
    page = " ".join(re.sub("<[^>]+>", " ", (results["report"].path / "log/report.html").read_text("utf-8")).split())
    assert "Selected, but rejected by hygiene 30" in page
    far = results["select"].summary["out_of_reach"]
    assert far > 50 and f"reach {far}" in page and f"{far + 30} picks only fill" in page

from benchmarks.soak import soak


def test_a_short_soak(tmp_path):
    _, readings, happened = soak(tmp_path, 600, seed=1, between=40)
    assert readings >= 600
    assert len(happened) >= 5

from tests.benchmarks.publish import published


def test_the_manual_shows_the_saved_results():
    for path, text in published().items():
        assert path.read_text("utf-8") == text, "run: python -m tests.benchmarks.publish"

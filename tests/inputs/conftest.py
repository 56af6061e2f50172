import pytest

from knowmat.inputs import open_inputs


@pytest.fixture
def table(tmp_path):
    """Writes a CSV file, and gives its rows and its labels."""

    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        samples = open_inputs(tmp_path / "t.csv", **options)
        return [s.read().data.tolist() for s in samples], [s.label for s in samples]

    return read

import pytest

import raydata_loaders as rl
from jobs import paths
from tests import s3


def test_a_file_is_written_read_and_deleted_in_a_folder_and_in_a_bucket(tmp_path):
    with s3.serve() as bucket:
        for folder in (str(tmp_path / "new"), (tmp_path / "uri").as_uri(), bucket.uri("runs")):
            path = paths.join(folder, "my run.json")
            assert not paths.exists(path)
            paths.write(path, b"{}")
            assert paths.exists(path) and paths.read(path) == b"{}"
            paths.delete(path)
            with pytest.raises(rl.LoaderError, match="run.json") as raised:
                paths.read(path)
            assert s3.SECRET not in str(raised.value)

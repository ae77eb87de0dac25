import pytest
from support.data import flat_png
from support.inputs import captions_of

import shardencode


@pytest.mark.slow
def test_a_dataset_saved_to_disk_is_an_input(tmp_path, out):
    import datasets

    data = datasets.Dataset.from_dict({"image": [{"bytes": flat_png(3), "path": None}], "text": ["three"]})
    datasets.DatasetDict(test=data.cast_column("image", datasets.Image())).save_to_disk("saved")
    assert [row[1:] for row in captions_of("saved", out, input__type="parquet")] == [(3, "three")]
    assert len(shardencode.Dataset(out, split="test")) == 1

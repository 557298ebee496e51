import io
from unittest import mock

import torch


def saved_on_gpu_zero():
    file = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save({"weights": torch.ones(8)}, file)
    file.seek(0)
    return file

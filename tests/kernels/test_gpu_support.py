"""What the Triton back end refuses on an older GPU."""

from unittest import mock

import pytest
import torch

from tokenmill import ops
from tokenmill.formats import PackedWeight, WeightFormat
from tokenmill.kernels.triton.runtime import Hardware, views

from ..gpu.stand_in import DEVICE, on_gpu


def test_packed_fp8_weights_are_refused_before_sm_89():
    weight = PackedWeight.zeros(WeightFormat(torch.float32, 8, 128, floating=True), (16, 128), DEVICE)
    a100 = Hardware(capability=80, num_sms=108, shared_bytes=163 << 10)
    with on_gpu(), mock.patch.object(views, "hardware", return_value=a100), pytest.raises(ValueError, match=r"8\.9"):
        ops.linear(torch.zeros(1, 128, device=DEVICE), weight)

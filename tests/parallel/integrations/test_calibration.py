import copy

import pytest
import torch
from helpers import RELEASED_FILES, assert_same_bits, in_processes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import thinreduce as tr
from thinreduce.configs.formats.channel_scales_file import (
    Calibration,
    LayerCalibration,
    read_calibration,
    write_calibration,
)

INT8 = tr.CommConfig("int8")


def loud_mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 128), nn.Dropout(0.0))
    model[2].weight.data[5] *= 300
    return model


def split(model, comm, layout=Replicate(), **keywords):  # noqa: B008
    row = tr.QuantizedRowwiseParallel(comm, output_layouts=layout, **keywords)
    return parallelize_module(copy.deepcopy(model), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": row})


@pytest.mark.integration
def test_a_model_is_calibrated_saved_and_loaded(tmp_path):
    def rank(rank):
        whole, (samples, x), path = loud_mlp(), torch.randn(2, 4, 16, 32), tmp_path / f"{rank}.yaml"
        with tr.Communicator(device="cpu", config=INT8) as comm:
            for layout in (Shard(1), Replicate()):
                model = split(whole, comm, layout)
                exact = whole(x).chunk(2, 1)[rank] if layout.is_shard() else whole(x)
                before, scales = model(x), tr.calibrate(model, samples.split(2))
                assert scales.keys() == {"2"} and torch.equal(scales["2"], tr.channel_scales(whole(samples)))
                after = model(x)
                assert model.training and (after - exact)[..., 6:].norm() < (before - exact)[..., 6:].norm() / 10

            after.sum().backward()
            whole(x).sum().backward()
            torch.testing.assert_close(model[0].weight.grad.full_tensor(), whole[0].weight.grad, rtol=1e-4, atol=1e-3)
            assert model.state_dict().keys() == whole.state_dict().keys()

            tr.save_channel_scales(compiled := torch.compile(model, fullgraph=True, backend="aot_eager"), path)
            tr.load_channel_scales(loaded := split(whole, comm), path)
            for each in (compiled, loaded, split(whole, comm, channel_scales=scales["2"])):
                assert_same_bits(each(x), after)

            for stored, complaint in [({"1": None}, "lacks .* '2'"), ({"2": torch.ones(3)}, "2: .* has 3 values")]:
                write_calibration(path, Calibration({name: LayerCalibration(it) for name, it in stored.items()}))
                with pytest.raises(ValueError, match=complaint):
                    tr.load_channel_scales(loaded, path)
            with pytest.raises(ValueError, match="batches is empty"):
                tr.calibrate(loaded, [])
            assert_same_bits(loaded(x), after)
            with pytest.raises(ValueError, match="sharded along its channels"):
                tr.calibrate(split(whole, comm, Shard(2)), x)

    in_processes(rank, 2)


def test_a_model_without_quantized_layers_is_refused():
    with pytest.raises(ValueError, match="no layer that QuantizedRowwiseParallel has split"):
        tr.calibrate(loud_mlp(), [torch.ones(2, 32)])


def test_the_first_format_opens():
    stored = read_calibration(RELEASED_FILES / "channel_scales_v1.yaml")
    assert stored.layers["layers.0.mlp.down_proj"].scales.tolist() == [1, 1 / 16, 2**24, 2] and stored.carry is None
    assert stored.layers["7"].scales.tolist() == [8] and stored.layers["layers.1.mlp.down_proj"] == (None, None)


@pytest.mark.parametrize("name", ["scales.yaml", "scales.json"])
def test_the_second_format_opens_and_is_written_again(name, tmp_path):
    write_calibration(tmp_path / name, read_calibration(RELEASED_FILES / "channel_scales_v2.yaml"))
    stored = read_calibration(tmp_path / name)
    assert stored.carry is True and stored.first_layer == "layers.0.self_attn.o_proj"
    assert [(None if scales is None else scales.tolist(), codecs) for scales, codecs in stored.layers.values()] == [
        ([1, 1 / 16, 2**24, 2], tr.CommConfig("int8_hadamard")),
        ([2, 1, 1, 1], tr.CommConfig("int4", gather_codec="int8", group_size=64)),
        (None, None),
        ([8], None),
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("exponents: {a: '1'}", "not a file of channel scales"),
        ("format_version: 3\nlayers: {}", "needs a newer thinreduce"),
        ("format_version: 2\nlayers: {a: {codec: int7}}", "a: codec must be one of"),
        ("format_version: 2\nlayers: {a: {group_size: 64}}", "a: group_size needs a codec"),
        ("format_version: 2\nlayers: {a: {}}\ncary: true", "Did you mean 'carry'"),
        ("format_version: 2\nlayers: {a: {}}\nfirst_layer: b", "not among the layers"),
        ("format_version: 1\nexponents: {a: 1 0.5}", "exponents of a must be integers"),
    ],
)
def test_a_bad_file_is_named(text, complaint, tmp_path):
    (tmp_path / "scales.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"scales.yaml: .*{complaint}"):
        read_calibration(tmp_path / "scales.yaml")

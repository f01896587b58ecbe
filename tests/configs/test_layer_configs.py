import pytest

import thinreduce as tr
from thinreduce.configs.layer_configs import configs_by_layer

NAMES = ["h.0.attn.c_proj", "h.0.mlp.c_proj", "h.1.attn.c_proj", "h.1.mlp.c_proj"]


@pytest.mark.parametrize(
    ("choice", "codecs"),
    [
        ("int4", "int4 int4 int4 int4"),
        ({"*": "int4", 1: "int8", "h.1.attn.c_proj": tr.CommConfig("int6")}, "int4 int8 int6 int4"),
        ({"h.0.*": "int8", "*.mlp.*": "int6", "*": "int4"}, "int8 int8 int4 int6"),
        (lambda number: "int8" if number < 1 else "int4", "int8 int4 int4 int4"),
        (lambda number, name: "int8" if "mlp" in name else "int4", "int4 int8 int4 int8"),
        (lambda number, bits=5: f"int{bits}", "int5 int5 int5 int5"),
    ],
)
def test_each_layer_gets_its_config(choice, codecs):
    assert configs_by_layer(choice, NAMES) == [tr.CommConfig(codec) for codec in codecs.split()]


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ({4: "int8", "*": "int4"}, ValueError, r"4 matches no row-parallel layer: they run from 0 \(h.0.attn"),
        ({"*.o_proj": "int8", "*": "int4"}, ValueError, "o_proj' matches no"),
        ({"h.0.*": "int8"}, ValueError, r'layer 2 \(h.1.attn.c_proj\) has no config: add the key "\*"'),
        ({0: "int8", NAMES[0]: "int4"}, ValueError, "both its number and its name"),
        ({0: "int8"}.get, ValueError, "layer 1 .* has no config"),
        ({(0, 1): "int8"}, TypeError, "its number, its name or a pattern"),
        ({"*": 8}, TypeError, "must be a CommConfig"),
    ],
)
def test_a_choice_that_does_not_fit_the_layers_raises(choice, error, message):
    with pytest.raises(error, match=message):
        configs_by_layer(choice, NAMES)

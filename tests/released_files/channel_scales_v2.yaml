# For `thinreduce.load_channel_scales`, or the launcher's --calibration.
# Channel scales are given as exponents of two.
format_version: 2
carry: true
first_layer: layers.0.self_attn.o_proj
layers:
  layers.0.self_attn.o_proj:
    codec: int8_hadamard
    exponents: 0 -4 24 1
  layers.0.mlp.down_proj:
    codec: int4
    gather_codec: int8
    group_size: 64
    exponents: 1 0 0 0
  layers.1.mlp.down_proj: {}
  '7':
    exponents: '3'

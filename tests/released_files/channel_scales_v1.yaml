# Channel scales, as exponents of two. `thinreduce.load_channel_scales` reads them.
format_version: 1
exponents:
  layers.0.mlp.down_proj: 0 -4 24 1
  layers.1.mlp.down_proj: null
  '7': '3'

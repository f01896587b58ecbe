format_version: 1
fully_shard_parallel_size: 2
tensor_parallel_size: 2
fsdp_plan:
  apply_modules:
    model.layers.{*}: {reshard_after_forward: false}
  param_dtype: bf16
tp_plan: {colwise_parallel: ['*.up_proj'], rowwise_parallel: ['*.down_proj']}
ep_plan: {dispatcher: mc2}
quantization_plan: {quant_recipe: mxfp8, extra_args: {note: [1, 2]}}
comm_plan:
  activations: int8_hadamard
  gradients: {codec: int8, group_size: 64}

// Wraps every aten op that has a CUDA kernel. PyTorch's CUDA host code still checks the arguments and allocates the
// results. If it tries to launch anything, the op's CPU kernel is queued on the current stream instead.
//
// That kernel gets aliases which own nothing, so memory that is freed too early is reused under it, as on a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "machine.h"

using namespace c10;
using at::Tensor;

static IValue map_tensors(const IValue &value, const std::function<Tensor(const Tensor &)> &change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue &item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// A result that is undefined keeps its place.
static std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> all;
  for (const IValue &value : values) {
    if (value.isTensor()) all.push_back(value.toTensor());
    else map_tensors(value, [&](const Tensor &each) { return all.emplace_back(each); });
  }
  return all;
}

static Tensor on_host(const Tensor &tensor) {
  if (tensor.is_cuda()) {
    Tensor alias = at::from_blob((void *)tensor.const_data_ptr(), tensor.sizes(), tensor.strides(),
                                 at::dtype(tensor.dtype()).device(kCPU));
    alias._set_neg(tensor.is_neg()), alias._set_conj(tensor.is_conj());
    return alias;
  }
  Tensor copy = tensor.clone();  // Dropping the caller's own tensor in a stream's thread could need the GIL.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

static Stack on_host(const FunctionSchema &schema, const Stack &arguments, Device device) {
  Stack host;
  for (const IValue &argument : arguments) {
    if (schema.arguments()[host.size()].name() == "generator") {
      auto own = argument.isGenerator() ? argument.toGenerator() : at::globalContext().defaultGenerator(device);
      host.push_back(at::detail::createCPUGenerator(own.current_seed() * 1000003 + own.get_offset()));
    } else {
      host.push_back(argument.isDevice() ? Device(kCPU)
                                         : map_tensors(argument, [](auto &each) { return on_host(each); }));
    }
  }
  return host;
}

static Stack call_on_host(const OperatorHandle &op, Stack stack) {
  InferenceMode guard;
  op.callBoxed(&stack);
  return stack;
}

static Device device_of(const std::vector<Tensor> &tensors) {
  for (const Tensor &each : tensors)
    if (each.defined() && each.is_cuda()) return each.device();
  return Device(kCUDA, cuda::current_device());
}

// Whether the op's host code reads what its kernels compute, as to learn the shape of the result.
static bool needs_values(const OperatorHandle &op, const std::vector<Tensor> &inputs) {
  if (op.schema().name() != "aten::index" && op.schema().name() != "aten::_index_put_impl_")
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  return std::any_of(inputs.begin() + 1, inputs.end(),
                     [](auto &each) { return each.defined() && each.dtype() == kBool; });
}

struct Wrapped : OperatorKernel {
  SafeKernelFunction original;
  Wrapped(SafeKernelFunction kernel) : original(std::move(kernel)) {}

  void operator()(const OperatorHandle &op, DispatchKeySet keys, Stack *stack) {
    const FunctionSchema &schema = op.schema();
    const std::string &name = schema.name();
    Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    auto inputs = tensors_in(arguments);
    // These are made of real copies of bytes, and of other ops.
    bool only_copies = name == "aten::_local_scalar_dense" || name == "aten::resize_" ||
                       (name == "aten::copy_" && inputs[0].device() != inputs[1].device());
    if (mute.is_on || only_copies) return original.callBoxed(op, keys, stack);

    if (needs_values(op, inputs)) {
      Device device = device_of(inputs);
      cuda::getCurrentCUDAStream(device.index()).synchronize();
      torch::jit::drop(*stack, arguments.size());
      for (const IValue &result : call_on_host(op, on_host(schema, arguments, device)))
        stack->push_back(name.ends_with('_') ? arguments[0]
                                             : map_tensors(result, [&](auto &each) { return each.to(device); }));
      return;
    }

    {
      mute = {.is_on = true};
      auto unmute = make_scope_exit([] { mute.is_on = false; });
      original.callBoxed(op, keys, stack);
    }
    if (!mute.has_dropped) return;
    auto targets = tensors_in(torch::jit::last(*stack, schema.returns().size()));
    Device device = device_of(targets.empty() ? inputs : targets);
    for (Tensor &each : targets) each = each.defined() ? on_host(each) : each;
    auto compute = [op, targets, host = on_host(schema, arguments, device)] {
      InferenceMode guard;
      auto results = tensors_in(call_on_host(op, host));
      for (size_t i = 0; i < targets.size(); i++) {
        const Tensor &to = targets[i], &from = results[i];
        if (to.defined() && from.defined() && to.numel() == from.numel() &&
            to.const_data_ptr() != from.const_data_ptr())
          to.copy_(from.reshape(to.sizes()));
      }
    };
    C10_CUDA_CHECK(enqueue(cuda::getCurrentCUDAStream(device.index()).stream(), compute));
  }
};

extern "C" void stand_in_wrap_ops() {
  struct : WarningHandler {
    void process(const Warning &) override {}
  } quiet;  // PyTorch warns of each kernel that is overridden.
  WarningUtils::WarningHandlerGuard guard(&quiet);
  auto *library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName &name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp(name);
    bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CUDA) || toString(name) == "aten::copy_";
    if (!name.name.starts_with("aten::") || !has_kernel) continue;
    auto kernel = std::make_unique<Wrapped>(op->getComputedKernelForDispatchKey(DispatchKey::CUDA));
    library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

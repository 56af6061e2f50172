// Runs each operation on the CPU, for tensors that claim to be on another device.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>
using namespace c10; using at::Tensor;
static Device DEV(kCPU); static DispatchKey KEY; static int64_t syncs = 0;

static DataPtr lend(const Storage& s, Device d) {
  return {s.mutable_data(), new Storage(s), [](void* p) { delete (Storage*)p; }, d};
}
static Storage twin(const Storage& s, Device d) {
  return Storage(Storage::use_byte_size_t(), s.nbytes(), d.is_cpu() ? DataPtr(s.mutable_data(), d) : lend(s, d), GetCPUAllocator(), true);
}
static void shape(const Tensor& to, const Tensor& t) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
}
static Tensor over(Storage s, const Tensor& t) {
  auto key = s.device().is_cpu() ? DispatchKey::CPU : KEY;
  Tensor out = at::detail::make_tensor<TensorImpl>(std::move(s), DispatchKeySet(key), t.dtype());
  shape(out, t);
  out.unsafeGetTensorImpl()->_set_conj(t.is_conj());
  return out;
}
static void run(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema(); const auto& name = schema.name();
  if (name == "aten::set_") return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  std::vector<std::pair<Tensor, Tensor>> seen;
  bool copy = name == "aten::copy_", host = false;
  auto down = [&](const Tensor& t, bool may) {
    if (!t.defined()) return t;
    if (t.is_cpu()) {
      host = true;
      TORCH_CHECK(may || t.dim() == 0, "Expected all tensors to be on the same device, but found ", DEV, " and cpu, in ", name);
      return t;
    }
    for (auto& [d, c] : seen) if (d.is_same(t)) return c;
    Storage s;
    for (auto& [d, c] : seen) if (d.storage().is_alias_of(t.storage())) s = c.storage();
    seen.emplace_back(t, over(s ? s : twin(t.storage(), kCPU), t));
    return seen.back().second;
  };
  size_t n = schema.arguments().size();
  for (size_t i = 0; i < n; i++) {
    IValue& v = (*stack)[stack->size() - n + i];
    auto* alias = schema.arguments()[i].alias_info();
    if (v.isTensor()) {
      TORCH_CHECK(copy || !(alias && alias->isWrite() && v.toTensor().defined() && v.toTensor().is_cpu()), "Expected all tensors to be on the same device: ", name, " writes to cpu");
      v = down(v.toTensor(), copy);
    } else if (v.isTensorList()) {
      List<Tensor> l; for (Tensor t : v.toTensorVector()) l.push_back(down(t, false)); v = l;
    } else if (v.isOptionalTensorList()) {  // Indices may be on the CPU.
      List<std::optional<Tensor>> l;
      for (auto t : v.toOptionalTensorVector()) l.push_back(t ? std::optional(down(*t, true)) : t);
      v = l;
    } else if (v.isDevice()) v = Device(kCPU);
    else TORCH_CHECK(!v.isGenerator(), "Expected a '", DEV.type(), "' device type for generator but found 'cpu'");
  }
  syncs += (copy && host) || name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal" || name == "aten::_unique2";
  { impl::ExcludeDispatchKeyGuard g(autograd_dispatch_keyset_with_ADInplaceOrView | python_ks | autocast_dispatch_keyset); op.callBoxed(stack); }
  for (auto& [d, c] : seen) {
    if (c.storage().data() != d.storage().data()) {
      d.storage().set_data_ptr_noswap(lend(c.storage(), DEV)); d.storage().set_nbytes(c.storage().nbytes());
    }
    if (d.sizes() != c.sizes() || d.strides() != c.strides()) shape(d, c);
  }
  auto up = [&](const Tensor& t) {
    if (!t.defined()) return t;
    for (auto& [d, c] : seen) if (c.is_same(t)) return d;
    if (copy) return t;
    TORCH_CHECK_TYPE(!(DEV.is_mps() && t.scalar_type() == kDouble), "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
    for (auto& [d, c] : seen) if (c.storage().is_alias_of(t.storage())) return over(d.storage(), t);
    return over(twin(t.storage(), DEV), t);
  };
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++) {
    IValue& v = (*stack)[i];
    if (v.isTensor()) v = up(v.toTensor());
    else if (v.isTensorList()) { List<Tensor> l; for (Tensor t : v.toTensorVector()) l.push_back(up(t)); v = l; }
  }
}
template <DeviceType D> struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return D; }
  Device exchangeDevice(Device) const override { return Device(D, 0); }
  Device getDevice() const override { return Device(D, 0); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, Device(D, 0)); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, Device(D, 0)); }
  Stream exchangeStream(Stream s) const noexcept override { return s; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
static void install(bool mps, std::vector<std::string> names) {
  DEV = Device(mps ? kMPS : kCUDA, 0); KEY = mps ? DispatchKey::MPS : DispatchKey::CUDA;
  impl::DeviceGuardImplRegistrar(kMPS, new Guard<kMPS>);
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard<kCUDA>);  // Autograd asks the build's accelerator.
  auto* lib = new torch::Library(torch::Library::IMPL, "aten", KEY, __FILE__, __LINE__);
  for (auto& n : names) lib->impl(n.c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
}
TORCH_LIBRARY(fake_device, m) {
  m.def("install", &install);
  m.def("syncs", []() -> int64_t { return syncs; });
}

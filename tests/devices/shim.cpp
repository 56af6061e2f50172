// Autograd asks the build's accelerator for streams. Loaded first, these answer before libtorch.
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/CUDAHooksInterface.h>
#ifdef FAKE_mps
namespace at::accelerator { std::optional<c10::DeviceType> getAccelerator(bool) { return c10::kMPS; } }
struct Hooks : at::MPSHooksInterface { bool hasPrimaryContext(c10::DeviceIndex) const override { return true; } };
namespace at::detail { const MPSHooksInterface& getMPSHooks() { static Hooks h; return h; } }
#else
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 92400; }
  long versionRuntimeCuDNN() const override { return 92400; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};
namespace at::detail { const CUDAHooksInterface& getCUDAHooks() { static Hooks h; return h; } }
#endif

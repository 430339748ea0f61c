// Autograd asks these two registries about a device before it runs a backward pass, and a CPU-only torch has no entry
// for CUDA in either.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kOnlyDevice(c10::DeviceType::CUDA, 0);

class OneDeviceOneStream final : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
 public:
  c10::Device getDevice() const override { return kOnlyDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kOnlyDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only_stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only_stream(); }

 private:
  static c10::Stream only_stream() { return c10::Stream(c10::Stream::DEFAULT, kOnlyDevice); }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneDeviceOneStream)

namespace at {

// torch looks the hooks up by this class's name.
class CUDAHooks final : public CUDAHooksInterface {
 public:
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// The parts of a CUDA backend that torch asks for in C++: the current device and stream, pinned memory, and tensors that
// say they are on a GPU while their memory is the host's. The operators are in operators.py.

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex kDevices = 8;
thread_local DeviceIndex selected_device = 0;  // as in CUDA, every new thread starts on the first GPU
thread_local c10::StreamId current_streams[kDevices] = {};
std::atomic<bool> has_context[kDevices];

// Autograd uses this to run each backward operator on its forward one's device and stream.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return Device(c10::kCUDA, selected_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) selected_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override {
    device = device.has_index() ? device : getDevice();
    return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const noexcept override {
    Stream before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  // Autograd's own waits are not modelled. It needs none while a forward pass stays on one stream.
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

std::mutex pinned_lock;
std::map<const char*, size_t> pinned;  // the size of each block, by its start

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    has_context[selected_device] = true;
    void* data = c10::alloc_cpu(size + 1);
    std::lock_guard<std::mutex> held(pinned_lock);
    pinned[static_cast<char*>(data)] = size + 1;
    return {data, data, &release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    std::lock_guard<std::mutex> held(pinned_lock);
    pinned.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  std::string showConfig() const override { return "  - CUDA: a stand-in\n"; }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context[device]; }
  DeviceIndex getCurrentDevice() const override { return selected_device; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> held(pinned_lock);
    auto after = pinned.upper_bound(static_cast<const char*>(data));
    return after != pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
};

const Guard guard;
const bool installed = [] {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)] = &guard;
  // torch has made its hooks by now, and keeps them for good. Ours have no fields, so they fit in the same place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  return true;
}();

at::Tensor shaped_as(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return made;
}

// A device's storage owns the host's storage that holds its bytes.
at::Tensor to_device(const at::Tensor& host, int64_t index) {
  auto* owned = new c10::Storage(host.storage());
  auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr data(const_cast<void*>(owned->data()), owned, release, Device(c10::kCUDA, index));
  c10::Storage storage(c10::Storage::use_byte_size_t(), owned->nbytes(), std::move(data));
  return shaped_as(host, std::move(storage), c10::DispatchKey::CUDA);
}

at::Tensor to_host(const at::Tensor& tensor) {
  return shaped_as(tensor, *static_cast<c10::Storage*>(tensor.storage().data_ptr().get_context()), c10::DispatchKey::CPU);
}

void rebind(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(other.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(other.sizes(), other.strides(), other.storage_offset());
}

}  // namespace

TORCH_LIBRARY(standin, library) {
  library.def("to_device", to_device);
  library.def("to_host", to_host);
  library.def("rebind", rebind);
  library.def("device", []() -> int64_t { return selected_device; });
  library.def("set_device", [](int64_t device) { selected_device = device; });
  library.def("stream", [](int64_t device) -> int64_t { return current_streams[device]; });
  library.def("set_stream", [](int64_t device, int64_t stream) { current_streams[device] = stream; });
  library.def("has_context", [](int64_t device) -> bool { return has_context[device]; });
  library.def("make_context", [](int64_t device) { has_context[device] = true; });
}

// The calls of the HIP runtime that the launcher makes, over the emulator. HIP's own header declares
// them, so a definition that differs does not compile.
//
// A code object is a text: the size of its shared memory, and the path of an emulator's build.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <stdlib.h>

#include <string>

struct ihipModule_t {
  const char* image;  // not copied
  int device;
};
struct ihipModuleSymbol_t {
  int (*emulate)(void* arguments, int blocks, int threads, int shared_bytes);
  int shared_bytes, device;
};

static thread_local int current_device;

// For the tests to read.
int modules_loaded;
hipStream_t last_stream;

const char* hipGetErrorName(hipError_t error) {
#define NAME(name) \
  if (error == name) return #name;
  NAME(hipErrorNotFound)
  NAME(hipErrorInvalidConfiguration)
  NAME(hipErrorInvalidDevice)
  NAME(hipErrorInvalidValue)
  NAME(hipErrorLaunchFailure)
  return "hipErrorUnknown";
}

hipError_t hipGetDevice(int* device) { return *device = current_device, hipSuccess; }

hipError_t hipSetDevice(int device) {
  if (device != 0 && device != 1) return hipErrorInvalidDevice;
  return current_device = device, hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  *module = new ihipModule_t{static_cast<const char*>(image), current_device};
  return ++modules_loaded, hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  if (module->device != current_device) return hipErrorInvalidDevice;
  char* path;
  int shared_bytes = strtol(module->image, &path, 10);
  void* symbol = dlsym(dlopen(path + 1, RTLD_NOW), (std::string("emulate_") + name).c_str());
  if (!symbol) return hipErrorNotFound;
  auto emulate = reinterpret_cast<decltype(ihipModuleSymbol_t::emulate)>(symbol);
  *function = new ihipModuleSymbol_t{emulate, shared_bytes, module->device};
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned dynamic_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  if (function->device != current_device) return hipErrorInvalidDevice;
  if (!parameters || extra || function->shared_bytes + dynamic_bytes > 65536)
    return hipErrorInvalidValue;
  if (grid_y * grid_z * block_y * block_z != 1 || !grid_x || 1ull * grid_x * block_x >> 32)
    return hipErrorInvalidConfiguration;
  last_stream = stream;
  bool failed = function->emulate(parameters[0], grid_x, block_x, function->shared_bytes);
  return failed ? hipErrorLaunchFailure : hipSuccess;
}

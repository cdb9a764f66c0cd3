// A libamdhip64.so for tests. Real hip-python loads it. It makes the checks that HIP makes, then
// hands each launch to a callback; with no callback a launch does nothing, for timing the host.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorInvalidConfiguration = 9,
  hipErrorInvalidDevice = 101,
  hipErrorFileNotFound = 301,
  hipErrorInvalidHandle = 400,
};

// Where hipDeviceProp_tR0600 keeps what the driver reads.
enum { PROPERTIES_BYTES = 1472, COMPUTE_UNITS_AT = 388, ARCH_NAME_AT = 1160 };

static const struct {
  const char *arch;
  int compute_units;
} devices[] = {
    {"gfx950:sramecc+:xnack-", 256},
    {"gfx950:sramecc+:xnack-", 128},  // half of a partitioned card
    {"gfx942:sramecc+:xnack-", 304},
    {"gfx90a:sramecc+:xnack-", 104},
};
enum { DEVICE_COUNT = sizeof devices / sizeof devices[0] };

typedef struct {
  char *path;
  int device;
} Module;

typedef struct {
  Module *module;
  char *symbol;
} Function;

typedef int (*OnLoad)(const char *path, int device);
typedef int (*OnLaunch)(const char *path, const char *symbol, int device, uintptr_t stream,
                        const unsigned *grid_block_lds, const void *arguments, size_t size);

static OnLoad on_load;
static OnLaunch on_launch;
static _Thread_local int current_device, last_error;

void testSetCallbacks(OnLoad load, OnLaunch launch) { on_load = load, on_launch = launch; }

static int finish(int error) { return error ? last_error = error : hipSuccess; }

int hipGetLastError(void) {
  int error = last_error;
  last_error = hipSuccess;
  return error;
}

int hipGetDeviceCount(int *count) { return *count = DEVICE_COUNT, hipSuccess; }

int hipGetDevice(int *device) { return *device = current_device, hipSuccess; }

int hipSetDevice(int device) {
  if (device < 0 || device >= DEVICE_COUNT) return finish(hipErrorInvalidDevice);
  return current_device = device, hipSuccess;
}

int hipGetDevicePropertiesR0600(char *properties, int device) {
  if (device < 0 || device >= DEVICE_COUNT) return finish(hipErrorInvalidDevice);
  memset(properties, 0, PROPERTIES_BYTES);
  memcpy(properties + COMPUTE_UNITS_AT, &devices[device].compute_units, sizeof(int));
  strcpy(properties + ARCH_NAME_AT, devices[device].arch);
  return hipSuccess;
}

int hipModuleLoad(Module **module, const char *path) {
  if (access(path, R_OK)) return finish(hipErrorFileNotFound);
  int error = on_load ? on_load(path, current_device) : hipSuccess;
  if (error) return finish(error);
  *module = malloc(sizeof(Module));
  **module = (Module){strdup(path), current_device};
  return hipSuccess;
}

int hipModuleGetFunction(Function **function, Module *module, const char *symbol) {
  if (!module) return finish(hipErrorInvalidHandle);
  *function = malloc(sizeof(Function));
  **function = (Function){module, strdup(symbol)};
  return hipSuccess;
}

// Stream 0 is the current device's; any other carries its device above the low 16 bits.
int hipModuleLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned lds_bytes, void *stream,
                          void **params, void **extra) {
  if (!function || function->module->device != current_device) return finish(hipErrorInvalidHandle);
  if (stream && (int)((uintptr_t)stream >> 16) != current_device)
    return finish(hipErrorInvalidHandle);
  if (params || !extra || extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)3)
    return finish(hipErrorInvalidValue);
  if (!x || !y || !z || y > 65536 || z > 65536 || block_x * block_y * block_z - 1 >= 1024)
    return finish(hipErrorInvalidConfiguration);
  if (!on_launch) return hipSuccess;

  // Like HIP, copy the arguments now, while other Python threads may be running.
  char arguments[4096];
  size_t size = *(size_t *)extra[3];
  if (size > sizeof arguments) return finish(hipErrorInvalidValue);
  memcpy(arguments, extra[1], size);
  const unsigned geometry[] = {x, y, z, block_x, block_y, block_z, lds_bytes};
  return finish(on_launch(function->module->path, function->symbol, current_device,
                          (uintptr_t)stream, geometry, arguments, size));
}

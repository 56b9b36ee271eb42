// A stand-in for NVIDIA's driver and for NVRTC. Kernels do nothing, and device memory is host memory.
//
// It promises no more than NVIDIA documents: a launch is in flight until its stream or the context is synchronized.
// Each call of interest appends a line to the file $MOCK_LOG, and a call that breaks a rule appends "violation".
// $MOCK_DRIVER (12020 for CUDA 12.2) and $MOCK_ARCHITECTURE (90) describe the machine. -DNVRTC=12040 sets NVRTC's version.
// With -DTRACKS_MEMORY it knows which pointers are device memory, and logs the direction of each cuMemcpyAsync.
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    atomic_int in_flight, is_capturing;
} Stream;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const void *attributes;
    unsigned attribute_count;
} LaunchConfig;

enum { INVALID_IMAGE = 200, MAX_STREAMS = 4096, FIRST_CREATED_STREAM = 3 };

// A stream's handle is its index. The first ones are CUDA's default streams.
static Stream streams[MAX_STREAMS];
static atomic_size_t stream_count = FIRST_CREATED_STREAM;
static Stream *stream_of(const void *handle) { return &streams[(size_t)handle]; }

static int setting(const char *name) { return atoi(getenv(name)); }

static int record(const char *format, ...) {
    FILE *log = fopen(getenv("MOCK_LOG"), "a");
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log, format, arguments);
    va_end(arguments);
    return fclose(log);
}

static int release(const char *what, void *memory) {
    for (size_t i = 0; i < stream_count; i++)
        if (streams[i].in_flight) record("violation: %s with work in flight\n", what);
    free(memory);
    return record("%s\n", what);
}

static void submit(const void *handle) {
    if (!stream_of(handle)->is_capturing) stream_of(handle)->in_flight = 1;
}

// Devices and contexts.

int cuDriverGetVersion(int *version) { return *version = setting("MOCK_DRIVER"), 0; }
int cuGetErrorString(int status, const char **text) { return *text = "refused by the mock", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Mock GPU"), 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { return *context = 1, 0; }
int cuCtxGetCurrent(size_t *context) { return *context = 1, 0; }
int cuStreamGetCtx(void *stream, size_t *context) { return *context = 1, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
    int architecture = setting("MOCK_ARCHITECTURE");
    if (attribute == MULTIPROCESSORS) *value = 132;
    if (attribute == MAJOR) *value = architecture / 10;
    if (attribute == MINOR) *value = architecture % 10;
    if (attribute == SHARED_BYTES) *value = (architecture == 90 ? 227 : 99) << 10;
    return 0;
}

int cuCtxSynchronize(void) {
    for (size_t i = 0; i < stream_count; i++) {
        if (streams[i].is_capturing) record("violation: the context is synchronized during a capture\n");
        streams[i].in_flight = 0;
    }
    return record("synchronize\n");
}

// Memory.

#ifdef TRACKS_MEMORY
enum { DEVICE_BYTES = 1 << 30, DEVICE_MEMORY = 2 };
static _Alignas(256) char device_memory[DEVICE_BYTES];
static atomic_size_t device_bytes_used;

static int is_on_device(const void *pointer) { return (size_t)pointer - (size_t)device_memory < DEVICE_BYTES; }
static const char *side(const void *pointer) { return is_on_device(pointer) ? "device" : "host"; }

int cuMemAlloc_v2(void **memory, size_t bytes) {
    size_t start = atomic_fetch_add(&device_bytes_used, (bytes + 255) / 256 * 256);
    return start + bytes > DEVICE_BYTES ? 2 : (*memory = device_memory + start, record("allocate\n"));
}

int cuMemFree_v2(void *memory) { return release("free", NULL); }

int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream) {
    return memcpy(to, from, bytes), record("copy %s to %s\n", side(from), side(to));
}

// The first attribute that qfuse asks for is the type of the memory.
int cuPointerGetAttributes(unsigned count, const unsigned *attributes, unsigned **values, const void *pointer) {
    return *values[0] = is_on_device(pointer) ? DEVICE_MEMORY : 0, 0;
}
#else
int cuMemAlloc_v2(void **memory, size_t bytes) { return posix_memalign(memory, 256, bytes) ? 2 : record("allocate\n"); }
int cuMemFree_v2(void *memory) { return release("free", memory); }
int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream) { return memcpy(to, from, bytes), 0; }
int cuPointerGetAttributes(void) { return 0; }
#endif

int cuMemAllocHost_v2(void **memory, size_t bytes) { return *memory = malloc(bytes), 0; }
int cuMemsetD8Async(void *to, unsigned char byte, size_t bytes, void *stream) { return memset(to, byte, bytes), 0; }
int cuMemFreeHost(void *memory) { return free(memory), 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream) { return memcpy(to, from, bytes), 0; }

// Modules. A cubin is the version of the NVRTC that made it, as text.

int cuModuleLoadData(void **module, const char *cubin) {
    if (atoi(cubin) / 1000 > setting("MOCK_DRIVER") / 1000) return INVALID_IMAGE;
    *module = calloc(1, 64);
    return record("load %s\n", cubin);
}

int cuModuleGetFunction(void **function, char *module, const char *name) { return *function = strncpy(module, name, 63), 0; }
int cuModuleUnload(void *module) { return release("unload", module); }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = 0, 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return record("shared KiB %d\n", value >> 10); }

// Streams and graphs.

int cuLaunchKernelEx(const LaunchConfig *config, const char *function, void **parameters, void **extra) {
    submit(config->stream);
    const char *how = stream_of(config->stream)->is_capturing ? "capture" : "launch";
    return record("%s %s %s\n", how, config->attribute_count ? "dependent" : "plain", function);
}

int cuStreamCreate(size_t *stream, unsigned flags) { return (*stream = stream_count++) >= MAX_STREAMS; }
int cuStreamSynchronize(void *stream) { return stream_of(stream)->in_flight = 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = stream_of(stream)->is_capturing, 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) { return atomic_exchange(&stream_of(stream)->is_capturing, 1); }
int cuStreamEndCapture(void *stream, void **graph) { return stream_of(stream)->is_capturing = 0; }
int cuGraphLaunch(void *graph, void *stream) { return submit(stream), 0; }
int cuEventElapsedTime(float *milliseconds, void *start, void *end) { return *milliseconds = 1, 0; }

// NVRTC. A program is a flag that says whether its source needs NVRTC 12.4.

#define TEXT(macro) QUOTED(macro)
#define QUOTED(number) #number
static const int architectures[] = {80, 86, 89, 90, 120};
static const size_t architecture_count = NVRTC >= 12080 ? 5 : 4;

int nvrtcVersion(int *major, int *minor) { return *major = NVRTC / 1000, *minor = NVRTC % 1000 / 10, 0; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = architecture_count, 0; }
int nvrtcGetSupportedArchs(int *list) { return memcpy(list, architectures, architecture_count * sizeof(int)), 0; }
int nvrtcCreateProgram(size_t *program, const char *source) { return *program = strstr(source, "wgmma") != NULL, 0; }
int nvrtcCompileProgram(size_t uses_wgmma) { return record("compile\n"), uses_wgmma && NVRTC < 12040; }
int nvrtcGetCUBINSize(size_t program, size_t *size) { return *size = sizeof TEXT(NVRTC), 0; }
int nvrtcGetCUBIN(size_t program, char *cubin) { return strcpy(cubin, TEXT(NVRTC)), 0; }

#define SUCCEEDS(function) \
    int function(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuGraphInstantiateWithFlags)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(nvrtcGetProgramLogSize)
SUCCEEDS(nvrtcGetProgramLog)
SUCCEEDS(nvrtcGetPTXSize)
SUCCEEDS(nvrtcGetPTX)
SUCCEEDS(nvrtcDestroyProgram)

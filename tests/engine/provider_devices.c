// The provider must list the processor on a machine with many GPUs. The runtime puts those first among the hardware that
// it has found, and has room for eight of a provider's devices. scripts/check_provider.sh runs this.
#include <assert.h>
#include <onnxruntime_c_api.h>
#include <string.h>

enum { ROOM = 8, GPUS = 9 };

OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger, OrtEpFactory **factories,
                             size_t capacity, size_t *count);

int main(void) {
    const OrtApi *api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtHardwareDevice *found[GPUS + 1];
    for (int at = 0; at <= GPUS; at++) {
        const OrtHardwareDeviceType type = at < GPUS ? OrtHardwareDeviceType_GPU : OrtHardwareDeviceType_CPU;
        assert(!api->GetEpApi()->CreateHardwareDevice(type, 0, at, "vendor", NULL, &found[at]));
    }

    OrtEpFactory *factory;
    OrtEpDevice *listed[ROOM];
    size_t count;
    assert(!CreateEpFactories("qfuse", OrtGetApiBase(), NULL, &factory, 1, &count));
    assert(!factory->GetSupportedDevices(factory, (const OrtHardwareDevice *const *)found, GPUS + 1, listed, ROOM, &count));
    assert(count > 0 && count <= ROOM);
    assert(strcmp(api->GetKeyValue(api->EpDevice_EpMetadata(listed[count - 1]), "device"), "cpu") == 0);
}

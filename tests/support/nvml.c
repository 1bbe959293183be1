/* Enough of libnvidia-ml for the real pynvml binding: three devices, told apart by UUID. */
#include <stdint.h>
#include <string.h>
#include <sys/time.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
typedef struct { const char *uuid; int utilization, has_samples; } Device;
typedef struct { unsigned long long stamp; union { double wide; unsigned value; }; } Sample;

static Device devices[] = {{"GPU-sampled", 80, 1}, {"GPU-polled", 30, 0}, {"MIG-slice", -1, 0}};

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **found) {
    for (int i = 0; i < 3; i++)
        if (!strcmp(uuid, devices[i].uuid)) return *found = &devices[i], SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Device *device, unsigned *rates) {
    if (device->utilization < 0) return NOT_SUPPORTED;
    return rates[0] = device->utilization, SUCCESS;
}

/* The last 10 s in steps of 0.2 s: idle until 5 s ago, and busy since. */
int nvmlDeviceGetSamples(Device *device, int kind, unsigned long long seen, int *type,
                         unsigned *count, Sample *samples) {
    if (!device->has_samples) return NOT_SUPPORTED;
    struct timeval now;
    gettimeofday(&now, 0);
    *type = 1, *count = 50;
    for (int i = 0; samples && i < 50; i++) {
        samples[i].stamp = now.tv_sec * 1000000ULL + now.tv_usec - (49 - i) * 200000;
        samples[i].value = i < 25 ? 0 : device->utilization;
    }
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *device, uint64_t *memory) {
    return memory[2] = 3000000000, SUCCESS;
}

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    return *milliwatts = 250000, SUCCESS;
}

/* A stand-in for libnvidia-ml.so.1, for the real pynvml binding to load.
 *
 * It serves the file that NVML_STAND_IN names, read anew at each nvmlInit:
 *   init STATUS
 *   gpu UUID NAME MIG LISTING_STATUS
 *   process GPU PID BYTES          (-1 bytes: not available)
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, MOST = 16 };
typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char uuid[96], name[96]; int mig, listing; unsigned count; Process processes[MOST]; } Gpu;
typedef struct { unsigned long long total, free, used; } Memory;

static Gpu gpus[MOST];
static unsigned gpu_count;

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    char line[256];
    int status = SUCCESS;
    gpu_count = 0;
    memset(gpus, 0, sizeof gpus);
    while (fgets(line, sizeof line, file)) {
        Gpu *next = &gpus[gpu_count];
        unsigned gpu, pid;
        long long bytes;
        sscanf(line, "init %d", &status);
        if (sscanf(line, "gpu %95s %95s %d %d", next->uuid, next->name, &next->mig, &next->listing) == 4) gpu_count++;
        if (sscanf(line, "process %u %u %lld", &gpu, &pid, &bytes) == 3)
            gpus[gpu].processes[gpus[gpu].count++] = (Process){pid, bytes};
    }
    fclose(file);
    return status;
}

int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, "999.1", size); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = gpu_count; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return SUCCESS; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) { strncpy(text, gpu->uuid, size); return SUCCESS; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { strncpy(text, gpu->name, size); return SUCCESS; }

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    *memory = (Memory){16ULL << 30, 12ULL << 30, 4ULL << 30};
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return gpu->mig ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, void *found) {
    unsigned room = *count;
    if (gpu->listing) return gpu->listing;
    *count = gpu->count;
    if (room < gpu->count) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < gpu->count; at++) memcpy((char *)found + at * STRIDE, &gpu->processes[at], sizeof(Process));
    return SUCCESS;
}

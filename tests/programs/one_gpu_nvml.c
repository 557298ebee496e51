/* An NVML that lists one GPU whatever the driver has. Compile with -DMIG=0 or -DMIG=1. */
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(void) { return 0; }
int nvmlDeviceGetName(void) { return 0; }
int nvmlDeviceGetUUID(void) { return 0; }
int nvmlDeviceGetCudaComputeCapability(void) { return 0; }
int nvmlDeviceGetMigMode(void *gpu, int *mode) { *mode = MIG; return 0; }

// The bare launch's kernel. Its argument is smaller than those of the kernels that it stands beside.
extern "C" __global__ void empty(void*) {}

/* Launches a kernel as the code that nvcc writes does. */
int cudaLaunchKernel(const void *kernel, ...), cudaGetLastError(void);

void double_in_place(float *values) { cudaLaunchKernel(double_in_place, values); }

void launch_and_ignore_the_error(float *values) {
    double_in_place(values);
    cudaGetLastError();
}

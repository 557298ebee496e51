/* An extension that links the driver and leaves it to torch to start it. ctypes can load it too. */
#include <Python.h>

int cuDeviceGetCount(int *count);

int count(void) {
    int found = -1;
    cuDeviceGetCount(&found);
    return found;
}

static PyObject *py_count(PyObject *module, PyObject *none) { return PyLong_FromLong(count()); }

static PyMethodDef methods[] = {{"count", py_count, METH_NOARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};

PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&definition); }

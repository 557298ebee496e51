/* The part of Python's C API that the witness uses. The names are looked up at run time, so one
   build serves every Python, needs no headers, and loads into programs that are not Python. */
#define PYTHON_API(X) \
    X(int, Py_IsFinalizing, (void)) \
    X(int, Py_AddPendingCall, (int (*)(void *), void *)) \
    X(void, Py_IncRef, (void *)) \
    X(void, Py_DecRef, (void *)) \
    X(void *, PyObject_CallFunction, (void *, const char *, ...)) \
    X(int, PyObject_IsTrue, (void *)) \
    X(int, PyErr_CheckSignals, (void)) \
    X(void, PyErr_Fetch, (void **, void **, void **)) \
    X(void, PyErr_Restore, (void *, void *, void *)) \
    X(int, PyGC_Disable, (void)) \
    X(int, PyGC_Enable, (void)) \
    X(int, PyGILState_Ensure, (void)) \
    X(void, PyGILState_Release, (int)) \
    X(void *, PyGILState_GetThisThreadState, (void)) \
    X(void *, PyThreadState_GetUnchecked, (void)) \
    X(int, PyThreadState_SetAsyncExc, (unsigned long, void *)) \
    X(void *, PyEval_SaveThread, (void)) \
    X(void, PyEval_RestoreThread, (void *))

#define DECLARE(result, name, parameters) result (*name) parameters;
extern struct python { PYTHON_API(DECLARE) } python __attribute__((visibility("hidden")));

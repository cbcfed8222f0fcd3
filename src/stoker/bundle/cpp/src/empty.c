/* All the code is in libnvinfer. The other libraries exist so that link lines need no change. */
typedef int stoker_empty_library;

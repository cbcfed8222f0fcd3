// TensorRT's C++ API, on Stoker. A bundle has only the half that runs engines.
#pragma once

#include "NvInferLegacyDims.h"
#include "NvInferRuntime.h"

#if __has_include("StokerBuilder.h")
#include "StokerBuilder.h"
#endif

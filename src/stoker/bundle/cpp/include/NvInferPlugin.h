#pragma once

#include "NvInfer.h"

// The stock plugins are operators of the compiler, so they need no registering, and an engine holds their code.
extern "C" TENSORRTAPI bool initLibNvInferPlugins(void *logger, char const *pluginNamespace);

namespace nvinfer1 {
namespace plugin {}
} // namespace nvinfer1

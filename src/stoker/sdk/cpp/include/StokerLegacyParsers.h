// Stoker reads no Caffe or UFF models. A program that only includes or names their parsers still compiles.
#pragma once

#include "NvInfer.h"

namespace stoker {

inline std::nullptr_t refuseLegacyParser() noexcept {
    if (nvinfer1::ILogger *logger = ::getLogger())
        logger->log(nvinfer1::ILogger::Severity::kERROR, "Stoker reads no Caffe or UFF models. Convert yours to ONNX.");
    return nullptr;
}

} // namespace stoker

namespace nvcaffeparser1 {

class ICaffeParser {};
inline ICaffeParser *createCaffeParser() noexcept { return stoker::refuseLegacyParser(); }
inline void shutdownProtobufLibrary() noexcept {}

} // namespace nvcaffeparser1

namespace nvuffparser {

class IUffParser {};
inline IUffParser *createUffParser() noexcept { return stoker::refuseLegacyParser(); }
inline void shutdownProtobufLibrary() noexcept {}

} // namespace nvuffparser

// Private to libnvinfer: failures, JSON, and blocks of memory.
#pragma once

#define STOKER_LIBRARY
// The library is the same whichever release the headers report to programs.
#undef NV_TENSORRT_MAJOR
#define NV_TENSORRT_MAJOR 10

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "NvInferRuntime.h"
#include "core.h"

namespace stoker {

using namespace nvinfer1;
using Severity = ILogger::Severity;

struct Failure {
    ErrorCode code;
    std::string reason;
};

__attribute__((format(printf, 1, 2))) [[noreturn]] void refuse(char const *format, ...);
// Throws the C runtime's last error unless `isFine`.
void check(bool isFine, ErrorCode code = ErrorCode::kFAILED_EXECUTION);
// What the exception that is being handled says.
Failure currentFailure();
void report(Reporter const &reporter, char const *call, Failure const &failure) noexcept;
void noteLogger(ILogger &logger);

// TensorRT's way of failing: a return value that says so, and a line in the log.
template <typename Result, typename Body>
Result attempt(Reporter const &reporter, char const *call, Result failed, Body body) noexcept {
    try {
        return body();
    } catch (...) {
        report(reporter, call, currentFailure());
        return failed;
    }
}

// Reads what Python writes. A member or an item that is missing is null, and a number keeps only its whole part.
class Json {
   public:
    static Json parse(char const *text, size_t size);
    Json const &operator[](char const *key) const;
    Json const &at(size_t index) const;
    explicit operator bool() const { return !isNull; }
    Dims64 dims() const;

    bool isNull = true;
    int64_t number = 0;
    std::string text, key;
    std::vector<Json> items;
};

class HostMemory final : public IHostMemory {
   public:
    explicit HostMemory(std::string bytes) : mBytes(std::move(bytes)) {}
    void *data() const noexcept override { return &mBytes[0]; }
    size_t size() const noexcept override { return mBytes.size(); }

   private:
    mutable std::string mBytes;
};

// Plugin fields that own their names and bytes.
class Fields {
   public:
    struct Field {
        std::string name;
        PluginFieldType type;
        std::string bytes;
    };

    static int64_t bitsOf(PluginFieldType type, Caller caller);
    PluginFieldCollection const *collection(Caller caller);
    std::vector<Field> all;

   private:
    std::vector<PluginField> mViews;
    PluginFieldCollection mCollection;
};

// A JSON string.
std::string quoted(std::string const &text);

inline char const *orEmpty(char const *text) { return text ? text : ""; }

inline IPluginCreator *asV2(IPluginCreatorInterface *creator) {
    bool isV2 = creator && !strcmp(creator->getInterfaceInfo().kind, "PLUGIN CREATOR_V1");
    return isV2 ? static_cast<IPluginCreator *>(creator) : nullptr;
}

constexpr Dims64 kInvalidDims{-1, {}};

} // namespace stoker

// What the building classes rest on. Each is a handle to an object of Stoker's Python API, which lives in a child
// process. A call that fails there, or that finds the child gone, logs why and returns false, null or a rank of -1.
#pragma once

#include <initializer_list>

#include "NvInferRuntime.h"

namespace nvinfer1 {

class IInt8Calibrator : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IInt8Calibrator")
    virtual int32_t getBatchSize() const = 0;
    virtual bool getBatch(void *bindings[], char const *names[], int32_t nbBindings) = 0;
    virtual void const *readCalibrationCache(size_t &length) = 0;
    virtual void writeCalibrationCache(void const *cache, size_t length) = 0;
    virtual CalibrationAlgoType getAlgorithm() = 0;
};

class IInt8EntropyCalibrator : public IInt8Calibrator {
   public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION; }
};

class IInt8EntropyCalibrator2 : public IInt8Calibrator {
   public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION_2; }
};

class IInt8MinMaxCalibrator : public IInt8Calibrator {
   public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kMINMAX_CALIBRATION; }
};

// Ranges are clipped at its quantile. Its other three calls are never made.
class IInt8LegacyCalibrator : public IInt8Calibrator {
   public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kLEGACY_CALIBRATION; }
    virtual double getQuantile() const = 0;
    virtual double getRegressionCutoff() const = 0;
    virtual void const *readHistogramCache(size_t &length) = 0;
    virtual void writeHistogramCache(void const *cache, size_t length) = 0;
};

class IProgressMonitor : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IProgressMonitor")
    virtual void phaseStart(char const *phase, char const *parent, int32_t nbSteps) = 0;
    // Returning false cancels the build.
    virtual bool stepComplete(char const *phase, int32_t step) = 0;
    virtual void phaseFinish(char const *phase) = 0;
};

} // namespace nvinfer1

namespace stoker {

class Remote;

// An argument or a result.
struct Value {
    enum Kind {
        kNone,
        kBool,
        kInteger,
        kReal,
        kEnum,
        kText,
        kBytes,
        kDims,
        kWeights,
        kObject,
        kCallback,
        kPluginV2,
        kPluginV3,
        kTensors,
        kFloats,
        kInt32s,
        kInt64s,
        kTexts
    };

    Kind kind = kNone;
    int64_t integer = 0; // Also the length of an array, and the count of weights.
    double real = 0;
    void const *pointer = nullptr;
    char const *name = nullptr; // The class of an enumeration's member, or of a callback.
    nvinfer1::DataType type{};  // Of weights.
    nvinfer1::Dims64 dims{-1, {}};

    static Value of(Kind kind, void const *pointer, int64_t integer = 0, char const *name = nullptr) noexcept {
        Value value;
        return value.kind = kind, value.pointer = pointer, value.integer = integer, value.name = name, value;
    }
    static Value of(double real) noexcept {
        Value value = of(kReal, nullptr);
        return value.real = real, value;
    }
    template <typename Size>
    static Value of(nvinfer1::BasicDims<Size> const &dims) noexcept {
        Value value = of(kDims, nullptr);
        return value.dims = converted<int64_t>(dims), value;
    }
    static Value of(nvinfer1::Weights weights) noexcept {
        Value value = of(kWeights, weights.values, weights.count);
        return value.type = weights.type, value;
    }

    template <typename Class>
    Class *object() const noexcept {
        return static_cast<Class *>(address<Remote>());
    }
    template <typename Item>
    Item *address() const noexcept {
        return static_cast<Item *>(const_cast<void *>(pointer));
    }
    nvinfer1::Weights weights() const noexcept { return {type, pointer, integer}; }
    nvinfer1::Permutation permutation() const noexcept {
        nvinfer1::Permutation result{};
        for (int32_t axis = 0; axis < dims.nbDims; axis++) result.order[axis] = static_cast<int32_t>(dims.d[axis]);
        return result;
    }
    nvinfer1::DimsHW heightAndWidth() const noexcept {
        return {static_cast<Extent>(dims.d[0]), static_cast<Extent>(dims.d[1])};
    }
    // Copies an array of floats out if there is room, as TensorRT's getters do, and gives its length.
    int32_t copyTo(float *values, int32_t room) const noexcept {
        if (values && room < integer) return -1;
        for (int64_t at = 0; values && at < integer; at++) values[at] = address<float>()[at];
        return static_cast<int32_t>(integer);
    }
};

class Link {
   public:
    virtual Value invoke(Remote const *target, char const *call, char const *member,
                         std::initializer_list<Value> arguments) noexcept = 0;
    virtual void release(Remote &object) noexcept = 0;

   protected:
    ~Link() = default;
};

class Remote : public Reporter {
   public:
    ~Remote() override {
        if (mLink) mLink->release(*this);
    }

    // Calls a method of the Python object, or reads or writes a property. `call` is for messages.
    Value stokerInvoke(char const *call, char const *member, std::initializer_list<Value> arguments) const noexcept {
        return mLink->invoke(this, call, member, arguments);
    }

   private:
    friend class Session;
    Link *mLink = nullptr;
    int64_t mHandle = 0;
    bool mIsOwned = false; // By the program. Any other goes with its network or builder.
};

// Deletes the plan.
inline nvinfer1::ICudaEngine *engineOf(nvinfer1::IHostMemory *plan, Reporter const &builder) noexcept {
    nvinfer1::IRuntime *runtime = plan ? stokerCreateRuntime(*builder.getLogger(), kCaller) : nullptr;
    if (runtime) runtime->setErrorRecorder(builder.getErrorRecorder());
    nvinfer1::ICudaEngine *engine = runtime ? runtime->deserializeCudaEngine(plan->data(), plan->size()) : nullptr;
    delete runtime;
    delete plan;
    return engine;
}

// Deletes the plan.
inline bool writeOut(nvinfer1::IHostMemory *plan, nvinfer1::IStreamWriter &writer) noexcept {
    int64_t left = plan ? static_cast<int64_t>(plan->size()) : -1;
    for (int64_t count = 1; left > 0 && count > 0; left -= count > 0 ? count : 0)
        count = writer.write(static_cast<char *>(plan->data()) + plan->size() - left, left);
    delete plan;
    return left == 0;
}

} // namespace stoker

extern "C" TENSORRTAPI stoker::Remote *stokerCreateBuilder(nvinfer1::ILogger &, stoker::Caller) noexcept;

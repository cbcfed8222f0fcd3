// The half of libnvinfer that runs engines: IRuntime and ICudaEngine here, and the rest in the parts that it includes.
#include "context.h"
#include "inspector.h"
#include "registry.h"
#include "support_bodies.h"

namespace stoker {
namespace {

Binding const kUnknown{"", "",   TensorIOMode::kNONE, DataType::kFLOAT, TensorFormat::kLINEAR, kInvalidDims, 0, 1,
                       -1, false};

class Engine final : public ICudaEngine {
   public:
    Engine(std::shared_ptr<Model const> model, Reporter const &maker) : mModel(std::move(model)) { reportAs(maker); }

    IExecutionContext *createExecutionContext(ExecutionContextAllocationStrategy) noexcept override {
        return attempt<IExecutionContext *>(*this, "ICudaEngine::createExecutionContext", nullptr, [&] {
            return new Context(mModel, mSelf, std::unique_ptr<ICudaEngine>(new Engine(mModel, *this)));
        });
    }
    IEngineInspector *createEngineInspector() const noexcept override { return new Inspector(mModel, *this); }
    IHostMemory *serialize() const noexcept override {
        return attempt<IHostMemory *>(*this, "ICudaEngine::serialize", nullptr,
                                      [&] { return new HostMemory(mModel->plan); });
    }

    char const *getName() const noexcept override {
        return mModel->notes["name"] ? mModel->notes["name"].text.c_str() : "Unnamed Network 0";
    }
    int32_t getNbLayers() const noexcept override { return static_cast<int32_t>(mModel->layers.items.size()); }
    int32_t getNbOptimizationProfiles() const noexcept override { return mModel->profileCount; }
    int32_t getMaxBatchSize() const noexcept override { return std::max(mModel->maxRows, 1); }
    bool hasImplicitBatchDimension() const noexcept override { return mModel->notes["has_implicit_batch"].number; }
    ProfilingVerbosity getProfilingVerbosity() const noexcept override {
        return static_cast<ProfilingVerbosity>(mModel->notes["verbosity"].number);
    }
    TacticSources getTacticSources() const noexcept override {
        return static_cast<TacticSources>(mModel->notes["tactic_sources"].number);
    }
    size_t getDeviceMemorySizeForProfile(int32_t profile) const noexcept override {
        return attempt<size_t>(*this, "ICudaEngine::getDeviceMemorySize", 0,
                               [&] { return core_arena_bytes(atBound(profile, OptProfileSelector::kMAX)->context()); });
    }

    int32_t getNbIOTensors() const noexcept override { return static_cast<int32_t>(mModel->tensors.size()); }
    char const *getIOTensorName(int32_t index) const noexcept override {
        return index >= 0 && index < getNbIOTensors() ? mModel->tensors[index].name : nullptr;
    }
    TensorIOMode getTensorIOMode(char const *name) const noexcept override {
        return mModel->find(name) ? mModel->find(name)->mode : TensorIOMode::kNONE;
    }
    int32_t const *getProfileTensorValues(char const *name, int32_t profile,
                                          OptProfileSelector bound) const noexcept override {
        return attempt<int32_t const *>(*this, "ICudaEngine::getProfileTensorValues", nullptr, [&] {
            return shapeInput(name).narrowValues[mModel->boundOf(profile, bound)].data();
        });
    }
    int64_t const *getProfileTensorValuesV2(char const *name, int32_t profile,
                                            OptProfileSelector bound) const noexcept override {
        return attempt<int64_t const *>(*this, "ICudaEngine::getProfileTensorValuesV2", nullptr, [&] {
            return shapeInput(name).values[mModel->boundOf(profile, bound)].data();
        });
    }

    int32_t getBindingIndex(char const *name) const noexcept override {
        auto const &names = mModel->bindingNames;
        auto found = std::find(names.begin(), names.end(), orEmpty(name));
        return found == names.end() ? -1 : static_cast<int32_t>(found - names.begin());
    }
    char const *getBindingName(int32_t index) const noexcept override {
        return index >= 0 && index < getNbBindings() ? mModel->bindingNames[index].c_str() : nullptr;
    }
    Binding const &stokerBinding(int32_t index) const noexcept override {
        return *attempt<Binding const *>(*this, "ICudaEngine", &kUnknown, [&] { return &mModel->bound(index); });
    }

   private:
    Binding const &named(char const *name) const noexcept override {
        return *attempt<Binding const *>(*this, "ICudaEngine", &kUnknown, [&] { return &mModel->named(name); });
    }

    Dims64 profileShape(char const *name, int32_t profile, OptProfileSelector bound) const noexcept override {
        return attempt(*this, "ICudaEngine::getProfileShape", kInvalidDims, [&] {
            Tensor const &tensor = mModel->named(name);
            size_t place = mModel->boundOf(profile, bound);
            if (tensor.isInput()) return tensor.shapes[place];
            return isKnown(tensor.dims) ? tensor.dims : atBound(profile, bound)->shape(tensor);
        });
    }

    Tensor const &shapeInput(char const *name) const {
        Tensor const &tensor = mModel->named(name);
        if (!tensor.isShapeInput) refuse("'%s' is not a shape input.", name);
        return tensor;
    }

    // A scratch context whose inputs are at the profile's least, usual or greatest.
    std::unique_ptr<Execution> atBound(int32_t profile, OptProfileSelector bound) const {
        size_t place = mModel->boundOf(profile, bound);
        std::unique_ptr<Execution> run(new Execution(*mModel));
        run->selectProfile(profile);
        run->setRows(bound == OptProfileSelector::kMIN ? 1 : getMaxBatchSize());
        for (Tensor const &tensor : mModel->tensors) {
            if (tensor.isInput()) run->setShape(tensor, tensor.shapes[place]);
            if (!tensor.isShapeInput) continue;
            std::string &bytes = run->slot(tensor).ownValues;
            for (int64_t at = 0; at < volume(tensor.shapes[place].d, tensor.dims.nbDims); at++) {
                int64_t value = tensor.values[place].empty() ? 1 : tensor.values[place].at(at);
                bytes.append(reinterpret_cast<char const *>(&value), tensor.bytesPerComponent);
            }
            run->setAddress(tensor, &bytes[0]);
        }
        run->resolve();
        return run;
    }

    std::shared_ptr<Model const> mModel;
    std::shared_ptr<ICudaEngine> mSelf{this, [](ICudaEngine *) {}}; // It owns nothing: contexts see it expire.
};

class Runtime final : public IRuntime {
   public:
    Runtime(ILogger &logger, Caller caller) : mCaller(caller) { noteLogger(*(mLogger = &logger)); }

    ICudaEngine *deserializeCudaEngine(void const *data, size_t bytes, IPluginFactory *) noexcept override {
        return load([&] { return data ? std::string(static_cast<char const *>(data), bytes) : std::string(); });
    }
    ICudaEngine *deserializeCudaEngine(IStreamReader &reader) noexcept override {
        return load([&] { return drain([&](char *to, int64_t bytes) { return reader.read(to, bytes); }); });
    }
    ICudaEngine *deserializeCudaEngine(IStreamReaderV2 &reader) noexcept override {
        return load([&] { return drain([&](char *to, int64_t bytes) { return reader.read(to, bytes, nullptr); }); });
    }

   private:
    // Reads no further than the size that the file's third word gives, since some readers fail at their end.
    template <typename Read>
    static std::string drain(Read read) {
        std::string plan;
        for (int64_t size = 24, done = 0, count = 1; done < size && count > 0;
             plan.resize(done += std::max<int64_t>(count, 0))) {
            plan.resize(std::min<int64_t>(size, done + (1 << 24)));
            count = read(&plan[done], static_cast<int64_t>(plan.size()) - done);
            if (done + count == 24 && !plan.compare(1, 6, "STOKER")) memcpy(&size, &plan[16], sizeof size);
        }
        return plan;
    }

    template <typename Read>
    ICudaEngine *load(Read read) noexcept {
        return attempt<ICudaEngine *>(*this, "IRuntime::deserializeCudaEngine", nullptr, [&] {
            auto model = std::make_shared<Model const>(read(), mCaller);
            for (Json const &call : model->calls.items)
                if (!isForDla(call)) creatorFor(recordOf(call));
            if (char const *warning = stoker_engine_warning(model->engine())) mLogger->log(Severity::kWARNING, warning);
            return new Engine(model, *this);
        });
    }

    Caller mCaller;
};

} // namespace
} // namespace stoker

nvinfer1::IRuntime *stokerCreateRuntime(nvinfer1::ILogger &logger, stoker::Caller caller) noexcept {
    return new (std::nothrow) stoker::Runtime(logger, caller);
}

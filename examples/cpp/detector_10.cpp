// A detector's frame loop as TensorRT 10 has it: tensors by name, output allocators and enqueueV3. Given an ONNX model,
// it builds the engine first.
#include "common.h"

#include <NvOnnxParser.h>

#include <memory>

using namespace nvinfer1;

// Holds one output, and grows when it must. So the data may decide how many boxes there are.
class Output : public IOutputAllocator {
   public:
    ~Output() override { cudaFree(address); }

    void *reallocateOutputAsync(char const *, void *, uint64_t size, uint64_t, cudaStream_t) noexcept override {
        if (size > mCapacity) {
            cudaFree(address);
            address = nullptr;
            mCapacity = cudaMalloc(&address, size) == cudaSuccess ? size : 0;
        }
        return address;
    }

    void notifyShape(char const *, Dims const &dims) noexcept override { count = volume(dims); }

    void *address = nullptr;
    size_t count = 0;

   private:
    uint64_t mCapacity = 0;
};

static std::vector<char> build(std::string const &path, ILogger &logger) {
    std::unique_ptr<IBuilder> builder(createInferBuilder(logger));
    require(builder != nullptr, "create a builder");
    std::unique_ptr<INetworkDefinition> network(builder->createNetworkV2(0));
    std::unique_ptr<nvonnxparser::IParser> parser(nvonnxparser::createParser(*network, logger));
    require(parser->parseFromFile(path.c_str(), static_cast<int>(ILogger::Severity::kWARNING)), "parse the model");
    std::unique_ptr<IBuilderConfig> config(builder->createBuilderConfig());
    config->setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, 1U << 30);
    std::unique_ptr<IHostMemory> plan(builder->buildSerializedNetwork(*network, *config));
    require(plan != nullptr, "build the engine");
    return {static_cast<char *>(plan->data()), static_cast<char *>(plan->data()) + plan->size()};
}

int main(int count, char **words) {
    Options options(count, words);
    Logger logger;
    std::vector<char> plan = options.isOnnx() ? build(options.path, logger) : readFile(options.path);
    std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
    std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine != nullptr, "load the engine");
    std::vector<Output> outputs(engine->getNbIOTensors());
    std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
    require(context != nullptr, "create a context");

    char const *input = engine->getIOTensorName(0);
    require(engine->getTensorDataType(input) == DataType::kFLOAT, "fill an input that is not float32");
    Dims imageDims = engine->getProfileShape(input, 0, OptProfileSelector::kOPT);
    require(imageDims.nbDims >= 2 && context->setInputShape(input, imageDims), "set the input's shape");
    Output *found = nullptr;
    for (int index = 1; index < engine->getNbIOTensors(); index++) {
        char const *name = engine->getIOTensorName(index);
        require(context->setOutputAllocator(name, &outputs[index]), "run a model with several inputs");
        if (!found && holdsBoxes(engine->getTensorDataType(name), context->getTensorShape(name)))
            found = &outputs[index];
    }
    require(found != nullptr, "find the boxes among the outputs");

    cudaStream_t stream;
    cudaStreamCreate(&stream);
    void *image = nullptr;
    require(!cudaMalloc(&image, volume(imageDims) * sizeof(float)), "allocate");
    std::vector<float> pixels, boxes;
    Tally tally(options);
    for (long frame = 0; frame < options.frames; frame++) {
        drawFrame(frame, imageDims, pixels);
        cudaMemcpyAsync(image, pixels.data(), pixels.size() * sizeof(float), cudaMemcpyHostToDevice, stream);
        // The fault: the camera hands over no buffer.
        context->setTensorAddress(input, options.dropsFrame(frame) ? nullptr : image);
        bool hasRun = context->enqueueV3(stream);
        boxes.resize(found->count);
        cudaMemcpyAsync(boxes.data(), found->address, boxes.size() * sizeof(float), cudaMemcpyDeviceToHost, stream);
        cudaStreamSynchronize(stream);
        tally.note(frame, hasRun, boxes);
    }
    cudaFree(image);
    cudaStreamDestroy(stream);
    return tally.finish();
}

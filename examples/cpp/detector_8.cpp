// A detector's frame loop as TensorRT 8 has it: bindings by index, enqueueV2 and destroy(). It only runs engines.
#include "common.h"

#include <NvInferPlugin.h>

using namespace nvinfer1;

int main(int count, char **words) {
    Options options(count, words);
    require(!options.isOnnx(), "build: give this example an engine, from `stoker build`");
    Logger logger;
    initLibNvInferPlugins(&logger, "");
    std::vector<char> plan = readFile(options.path);
    IRuntime *runtime = createInferRuntime(logger);
    ICudaEngine *engine = runtime->deserializeCudaEngine(plan.data(), plan.size(), nullptr);
    require(engine != nullptr, "load the engine");
    IExecutionContext *context = engine->createExecutionContext();
    require(context != nullptr, "create a context");

    require(engine->getBindingDataType(0) == DataType::kFLOAT, "fill an input that is not float32");
    Dims imageDims = engine->getProfileDimensions(0, 0, OptProfileSelector::kOPT);
    context->setBindingDimensions(0, imageDims);
    require(imageDims.nbDims >= 2 && context->allInputDimensionsSpecified(), "set the input's shape");
    std::vector<void *> bindings(engine->getNbBindings());
    int boxesIndex = -1;
    for (int index = 0; index < engine->getNbBindings() / engine->getNbOptimizationProfiles(); index++) {
        Dims dims = context->getBindingDimensions(index);
        require(std::count(dims.d, dims.d + dims.nbDims, -1) == 0,
                "size an output that depends on the data: see detector_10");
        require(!cudaMalloc(&bindings[index], volume(dims) * bytesOf(engine->getBindingDataType(index))), "allocate");
        if (boxesIndex < 0 && !engine->bindingIsInput(index) && holdsBoxes(engine->getBindingDataType(index), dims))
            boxesIndex = index;
    }
    require(boxesIndex >= 0, "find the boxes among the outputs");

    cudaStream_t stream;
    cudaStreamCreate(&stream);
    void *image = bindings[0];
    std::vector<float> pixels, boxes(volume(context->getBindingDimensions(boxesIndex)));
    Tally tally(options);
    for (long frame = 0; frame < options.frames; frame++) {
        drawFrame(frame, imageDims, pixels);
        cudaMemcpyAsync(image, pixels.data(), pixels.size() * sizeof(float), cudaMemcpyHostToDevice, stream);
        bindings[0] = options.dropsFrame(frame) ? nullptr : image; // The fault: the camera hands over no buffer.
        bool hasRun = context->enqueueV2(bindings.data(), stream, nullptr);
        cudaMemcpyAsync(boxes.data(), bindings[boxesIndex], boxes.size() * sizeof(float), cudaMemcpyDeviceToHost,
                        stream);
        cudaStreamSynchronize(stream);
        tally.note(frame, hasRun, boxes);
    }
    int status = tally.finish();

    context->destroy();
    engine->destroy();
    runtime->destroy();
    bindings[0] = image;
    for (void *address : bindings) cudaFree(address);
    cudaStreamDestroy(stream);
    return status;
}

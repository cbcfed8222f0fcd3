// Builds and runs small networks, and prints the name of each check that passes. Expected values are worked out by
// hand. The argument is a model whose nodes are plugins: y = Third<factor=3>(Relu(Twice<factor=2>(x))), for x of [n,
// 2].
#include <signal.h>
#include <unistd.h>

#include <fstream>
#include <type_traits>

#include "plugins.h"

static_assert(sizeof(Dims{}.d[0]) == (NV_TENSORRT_MAJOR < 10 ? 4 : 8), "the macro chooses the type of Dims");

static void layers(IBuilder &builder) {
    Bench bench(builder);
    Floats kernel(4, 0), bias{10}, shift{1};
    ITensor *x = bench.network->addInput("x \"\xC3\xA9\xF0\x9F\x98\x80\"\n", DataType::kFLOAT, Dims4{1, 1, 2, 3});
    auto *convolution = bench.network->addConvolutionNd(*x, 1, DimsHW{2, 2}, weightsOf(kernel), weightsOf(bias));
    convolution->setPostPadding(DimsHW{1, 0});
    auto *leaky = bench.network->addActivation(*convolution->getOutput(0), ActivationType::kLEAKY_RELU);
    leaky->setAlpha(0.25F);
    auto *shuffle = bench.network->addShuffle(*leaky->getOutput(0));
    shuffle->setFirstTranspose({0, 1, 3, 2});
    shuffle->setReshapeDimensions(Dims2{1, -1});
    ITensor *parts[] = {shuffle->getOutput(0), bench.network->addConstant(Dims2{1, 1}, weightsOf(shift))->getOutput(0)};
    auto *joined = bench.network->addConcatenation(parts, 2);
    joined->setAxis(1);
    bench.output(joined->getOutput(0));

    CHECK(same(joined->getOutput(0)->getDimensions(), {1, 5}) && convolution->getStride().w() == 1);
    CHECK(leaky->getAlpha() == 0.25F && leaky->getActivationType() == ActivationType::kLEAKY_RELU);
    CHECK(leaky->getType() == LayerType::kACTIVATION && convolution->getKernelWeights().values == kernel.data());
    CHECK(dynamic_cast<IShuffleLayer *>(bench.network->getLayer(2)) == shuffle && !bench.network->getLayer(9));
    CHECK(bench.network->getInput(0) == x && convolution->getInput(0) == x && &bench.network->getBuilder() == &builder);
    CHECK(!bench.network->addInput(x->getName(), DataType::kFLOAT, Dims2{1, 1}) && logger.said("is empty or taken"));
    Owned<ITimingCache> cache(bench.config->createTimingCache(nullptr, 0));
    CHECK(bench.config->setTimingCache(*cache, false) && bench.config->getTimingCache() == cache.get());

    kernel[0] = 1, kernel[3] = -4; // Weights are read when the engine is built.
    bench.build();
    CHECK(!strcmp(bench.engine->getIOTensorName(0), x->getName()) && Owned<IHostMemory>(cache->serialize())->size());
    CHECK(near(bench.run({1, 2, 3, 4, 5, 6}, 5), {-2.25F, 14, -3, 15, 1}));
    Owned<IHostMemory> again(bench.engine->serialize());
    CHECK(again->size() == bench.plan->size() && !memcmp(again->data(), bench.plan->data(), again->size()));
    Owned<IRuntime> runtime(createInferRuntime(logger));
    CHECK(!runtime->deserializeCudaEngine(again->data(), again->size() - 1) && logger.said("damaged"));
    CHECK(!runtime->deserializeCudaEngine(nullptr, 0) && logger.said("not a Stoker engine"));
    CHECK(!runtime->deserializeCudaEngine(std::string(200, 't').replace(0, 4, "ftrt").data(), 200) &&
          logger.said("made by TensorRT"));
}

struct Recorder : IErrorRecorder {
    int32_t getNbErrors() const noexcept override { return errors; }
    ErrorCode getErrorCode(int32_t) const noexcept override { return {}; }
    ErrorDesc getErrorDesc(int32_t) const noexcept override { return ""; }
    bool hasOverflowed() const noexcept override { return false; }
    void clear() noexcept override { errors = 0; }
    bool reportError(ErrorCode, ErrorDesc) noexcept override { return ++errors; }
    RefCount incRefCount() noexcept override { return ++references; }
    RefCount decRefCount() noexcept override { return --references; }
    int errors = 0, references = 0;
};

struct Allocator : IOutputAllocator, IProfiler {
    void *reallocateOutput(char const *, void *, uint64_t size, uint64_t) noexcept override {
        return isFull || size > 4 * memory.count ? nullptr : memory.address;
    }
    void notifyShape(char const *, Dims const &dims_) noexcept override { dims = dims_; }
    void reportLayerTime(char const *name, float milliseconds) noexcept override {
        layers += *name && milliseconds >= 0;
    }
    Buffer<int32_t> memory{std::vector<int32_t>(8)};
    Dims dims{};
    bool isFull = false;
    int layers = 0;
};

static void profilesAndFailures(IBuilder &builder) {
    Recorder recorder;
    Allocator allocator;
    Bench bench(builder);
    ITensor *x = bench.network->addInput("x", DataType::kFLOAT, Dims{1, {-1}});
    bench.output(bench.network->addUnary(*x, UnaryOperation::kNEG)->getOutput(0));
    bench.output(bench.network->addNonZero(*x)->getOutput(0), "places");
    bench.addProfile({1, {1}}, {1, {4}}), bench.addProfile({1, {5}}, {1, {8}});
    IOptimizationProfile *partial = builder.createOptimizationProfile();
    partial->setDimensions("x", OptProfileSelector::kMIN, {1, {1}});
    CHECK(!partial->isValid() && bench.config->addOptimizationProfile(partial) == -1 && logger.said("kOPT"));
    IExecutionContext &context = bench.build();
    ICudaEngine &engine = *bench.engine;
    CHECK(engine.getNbBindings() == 6 && engine.getBindingIndex("y [profile 1]") == 4 &&
          &context.getEngine() == &engine);
    CHECK(same(engine.getProfileShape("y", 1, OptProfileSelector::kMAX), {8}) &&
          engine.getDeviceMemorySize() < 1 << 20);
    CHECK(engine.getTensorShape("z").nbDims == -1 && logger.said("It has 'x', 'y', 'places'"));

    context.setErrorRecorder(&recorder);
    Buffer<> input({0, 2, 0, 4, 5, 0}), y(Floats(6));
    char const *missing = nullptr;
    CHECK(context.inferShapes(1, &missing) == 1 && !strcmp(missing, "x") && same(context.getTensorShape("y"), {-1}));
    CHECK(context.setInputShape("x", {1, {4}}) && same(context.getTensorShape("places"), {1, -1}));
    CHECK(context.getMaxOutputSize("y") == 16 && context.getMaxOutputSize("places") == 32);
    context.setTensorAddress("x", input.address), context.setTensorAddress("y", y.address);
    context.setOutputAllocator("places", &allocator), context.setProfiler(&allocator);
    CHECK(context.enqueueV3(nullptr) && near(y.read(), {0, -2, 0, -4, 0}) && same(allocator.dims, {1, 2}));
    CHECK(allocator.memory.read()[1] == 3 && allocator.layers == engine.getNbLayers());
    context.setProfiler(nullptr);

    // A refused shape fails every run until one is accepted, and no earlier result survives.
    CHECK(!context.setInputShape("x", {1, {6}}) && logger.said("profile 0 allows [1] to [4]"));
    CHECK(!context.enqueueV3(nullptr) && logger.said("refused") && recorder.errors == 2);
    CHECK(std::isnan(y.read()[3]) && y.read()[4] == 0 && allocator.memory.read()[1] == INT32_MIN);
    allocator.isFull = true;
    CHECK(context.setInputShape("x", {1, {2}}) && !context.enqueueV3(nullptr) &&
          logger.said("allocator gave no memory"));
    CHECK(std::isnan(y.read()[1]));

    context.setOutputAllocator("places", nullptr);
    void *bindings[] = {nullptr, nullptr, nullptr, input.address, y.address, allocator.memory.address};
    CHECK(context.setOptimizationProfileAsync(1, nullptr) && !context.allInputDimensionsSpecified());
    CHECK(context.setBindingDimensions(3, {1, {6}}) && context.enqueueV2(bindings, nullptr, nullptr));
    CHECK(y.read()[4] == -5 && same(context.getBindingDimensions(5), {1, 3}) && allocator.memory.read()[2] == 4);
    bench.engine.reset(); // A context outlives its engine.
    CHECK(context.enqueueV3(nullptr) && context.getEngine().getNbIOTensors() == 3);
    bench.context.reset();
    CHECK(recorder.references == 0);
}

static void shapeInputs(IBuilder &builder) {
    Bench bench(builder);
    auto *shuffle = bench.network->addShuffle(*bench.network->addInput("x", DataType::kFLOAT, Dims{1, {6}}));
    shuffle->setInput(1, *bench.network->addInput("shape", DataType::kINT32, Dims{1, {2}}));
    shuffle->setSecondTranspose({1, 0});
    bench.output(shuffle->getOutput(0));
    IOptimizationProfile *profile = builder.createOptimizationProfile();
    int32_t bounds[][2] = {{1, 1}, {2, 3}, {3, 6}}, shape[] = {3, 2};
    for (int bound = 0; bound < 3; bound++)
        profile->setShapeValues("shape", OptProfileSelector(bound), bounds[bound], 2);
    bench.config->addOptimizationProfile(profile);
    IExecutionContext &context = bench.build();
    CHECK(bench.engine->isShapeBinding(1) &&
          bench.engine->getProfileShapeValues(0, 1, OptProfileSelector::kMAX)[1] == 6);
    CHECK(context.setInputShapeBinding(1, bounds[1]) && same(context.getTensorShape("y"), {3, 2}));
    Buffer<> x({0, 1, 2, 3, 4, 5}), y(Floats(6));
    context.setTensorAddress("x", x.address), context.setTensorAddress("shape", shape),
        context.setTensorAddress("y", y.address);
    CHECK(context.enqueueV3(nullptr) && near(y.read(), {0, 2, 4, 1, 3, 5}));
    shape[0] = 6, shape[1] = 1;
    CHECK(!context.enqueueV3(nullptr) && logger.said("allows 1 to 3") && std::isnan(y.read()[5]));
}

// Interleaved INT8 pixels, with a fourth channel that means nothing, in; channels last out.
static void formats(IBuilder &builder) {
    Bench bench(builder);
    ITensor *x = bench.network->addInput("x", DataType::kINT8, Dims4{1, 3, 1, 2});
    x->setDynamicRange(-254, 254), x->setAllowedFormats(1U << int(TensorFormat::kCHW4));
    ITensor *y = bench.network->addUnary(*x, UnaryOperation::kNEG)->getOutput(0);
    bench.output(y), y->setAllowedFormats(1U << int(TensorFormat::kHWC));
    IExecutionContext &context = bench.build();
    CHECK(same(bench.engine->getTensorShape("x"), {1, 3, 1, 2}) && same(context.getTensorStrides("y"), {6, 1, 6, 3}));
    CHECK(bench.engine->getTensorVectorizedDim("x") == 1 && bench.engine->getTensorComponentsPerElement("x") == 4);
    Buffer<int8_t> pixels({1, 2, 3, 99, 4, 5, -6, 99});
    Buffer<> result(Floats(6));
    void *bindings[] = {pixels.address, result.address};
    CHECK(context.executeV2(bindings) && near(result.read(), {-2, -4, -6, -8, -10, 12}));
}

struct Calibrator : IInt8MinMaxCalibrator {
    int32_t getBatchSize() const noexcept override { return 1; }
    bool getBatch(void *bindings[], char const *names[], int32_t) noexcept override {
        return bindings[0] = batch.address, !strcmp(names[0], "x") && batches++ < 2;
    }
    void const *readCalibrationCache(size_t &length) noexcept override { return length = 0, nullptr; }
    void writeCalibrationCache(void const *data, size_t length) noexcept override {
        cache.assign(static_cast<char const *>(data), length);
    }
    Buffer<> batch{{127, -1, 2, 3}};
    std::string cache;
    int batches = 0;
};

struct Monitor : IProgressMonitor {
    void phaseStart(char const *, char const *, int32_t) noexcept override { open++; }
    bool stepComplete(char const *, int32_t) noexcept override { return goesOn; }
    void phaseFinish(char const *) noexcept override { open--; }
    int open = 0;
    bool goesOn = false;
};

static void calibration(IBuilder &builder) {
    Calibrator calibrator;
    Monitor monitor;
    Bench bench(builder);
    Floats kernel{1, 1, 1, 1};
    ITensor *x = bench.network->addInput("x", DataType::kFLOAT, Dims4{1, 4, 1, 1});
    bench.output(bench.network->addConvolutionNd(*x, 1, DimsHW{1, 1}, weightsOf(kernel), {})->getOutput(0));
    bench.config->setProgressMonitor(&monitor);
    CHECK(!builder.buildSerializedNetwork(*bench.network, *bench.config) && logger.said("cancel") && !monitor.open);
    monitor.goesOn = true;
    bench.config->setFlag(BuilderFlag::kINT8), bench.config->setInt8Calibrator(&calibrator);
    bench.build();
    CHECK(bench.config->getInt8Calibrator() == &calibrator &&
          calibrator.cache.find("x: 3f800000") != std::string::npos);
    CHECK(near(bench.run({1, 2, 3, 4}, 1), {10}, 0.6F));
}

static IPluginV2 *create(char const *name, float factor) {
    PluginField field("factor", &factor, PluginFieldType::kFLOAT32, 1);
    PluginFieldCollection fields{1, &field};
    return getPluginRegistry()->getPluginCreator(name, "1")->createPlugin(name, &fields);
}

static void parsedPlugins(IBuilder &builder, char const *path) {
    Bench bench(builder);
    Owned<nvonnxparser::IParser> parser(nvonnxparser::createParser(*bench.network, logger));
    CHECK(!parser->parse("rubbish", 7) && parser->getNbErrors() == 1 && logger.said(parser->getError(0)->desc()));
    CHECK(parser->getError(0)->code() == nvonnxparser::ErrorCode::kMODEL_DESERIALIZE_FAILED);
    CHECK(parser->parseFromFile(path, 0) && bench.network->getLayer(0)->getType() == LayerType::kPLUGIN_V2);
    parser.reset();
    bench.addProfile(Dims2{1, 2}, Dims2{3, 2});
    IExecutionContext &context = bench.build();
    CHECK(context.setInputShape("x", Dims2{1, 2}) && near(bench.run({1, -2}, 4), {6, 0, 6, 0}));
    CHECK(context.setInputShape("x", Dims2{2, 2}) && same(context.getTensorShape("y"), {4, 2}));

    cudaStream_t stream;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    Buffer<> x({1, -2, 3, 4}), y(Floats(8));
    context.setTensorAddress("x", x.address), context.setTensorAddress("y", y.address);
    for (int run = 0; run < 3; run++) CHECK(context.enqueueV3(stream) && near(y.read(), {6, 0, 18, 24, 6, 0, 18, 24}));
#ifdef __CUDACC__
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaMemset(y.address, 0, 32), cudaDeviceSynchronize();
    CHECK(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) && context.enqueueV3(stream));
    CHECK(!cudaStreamEndCapture(stream, &graph) && !cudaGraphInstantiateWithFlags(&replay, graph, 0) &&
          y.read()[7] == 0);
    CHECK(!cudaGraphLaunch(replay, stream) && y.read()[7] == 24);
#endif
    pluginStatus = 5;
    CHECK(!context.enqueueV3(stream) && logger.said("returned 5 from enqueue()") && std::isnan(y.read()[7]));
    pluginStatus = 0;

    IPluginCreatorInterface *creator = getPluginRegistry()->getCreator("Third", "1");
    getPluginRegistry()->deregisterCreator(*creator);
    Owned<IRuntime> runtime(createInferRuntime(logger));
    CHECK(!runtime->deserializeCudaEngine(bench.plan->data(), bench.plan->size()) && logger.said("'Third' (version 1"));
    getPluginRegistry()->registerCreator(*creator, "");
}

// A plugin for fixed shapes sees one row, whether the batch is implicit or not.
static void fixedPlugin(IBuilder &builder, bool isImplicit) {
    Bench bench(builder, !isImplicit);
    if (isImplicit) builder.setMaxBatchSize(2);
    ITensor *x = bench.network->addInput("x", DataType::kFLOAT, isImplicit ? Dims(Dims2{1, 2}) : Dims3{2, 1, 2});
    IPluginV2 *plugin = create("Fixed", 3);
    IPluginV2Layer *layer = bench.network->addPluginV2(&x, 1, *plugin);
    plugin->destroy();
    CHECK(!strcmp(layer->getPlugin().getPluginType(), "Fixed"));
    bench.output(layer->getOutput(0));
    bench.build();
    CHECK(same(bench.engine->getTensorShape("y"), isImplicit ? std::vector<int64_t>{2} : std::vector<int64_t>{2, 2}));
    CHECK(near(bench.run({1, 2, 3, 4}, 4, isImplicit ? 2 : 1), {3, 6, 9, 12}));
    builder.reset();
}

static void stockPlugin(IBuilder &builder) {
    Bench bench(builder);
    Floats corners{0, 0, 2, 2, 0, 0, 2, 2.1F, 5, 5, 6, 6};
    float threshold = 0.5F;
    int32_t most = 2;
    PluginField fields[] = {{"iou_threshold", &threshold, PluginFieldType::kFLOAT32, 1},
                            {"max_output_boxes", &most, PluginFieldType::kINT32, 1}};
    PluginFieldCollection given{2, fields};
    IPluginV2 *plugin = getPluginRegistry()->getPluginCreator("EfficientNMS_TRT", "1")->createPlugin("nms", &given);
    ITensor *inputs[] = {bench.network->addConstant(Dims3{1, 3, 4}, weightsOf(corners))->getOutput(0),
                         bench.network->addInput("x", DataType::kFLOAT, Dims3{1, 3, 1})};
    bench.output(bench.network->addPluginV2(inputs, 2, *plugin)->getOutput(2));
    plugin->destroy();
    bench.build();
    CHECK(near(bench.run({0.8F, 0.9F, 0.7F}, 2), {0.9F, 0.7F}));
}

static void deadChild(IBuilder &builder) {
    Bench bench(builder);
    pid_t child = 0;
    std::ifstream("/proc/self/task/" + std::to_string(getpid()) + "/children") >> child;
    CHECK(child > 0 && !kill(child, SIGKILL));
    CHECK(!bench.network->addInput("x", DataType::kFLOAT, Dims2{1, 1}) && logger.said("died: Killed"));
    CHECK(!builder.buildSerializedNetwork(*bench.network, *bench.config) && logger.said("died: Killed"));
}

int main(int count, char **words) {
    Owned<IBuilder> builder(createInferBuilder(logger));
    if (!builder) return fputs(logger.errors.c_str(), stderr), 1;
    CHECK(count == 2);
    RUN(profilesAndFailures, *builder);
    RUN(parsedPlugins, *builder, words[1]);
    RUN(fixedPlugin, *builder, NV_TENSORRT_MAJOR < 10);
    RUN(layers, *builder);
    if (NV_TENSORRT_MAJOR >= 10) {
        RUN(shapeInputs, *builder);
        RUN(formats, *builder);
        RUN(calibration, *builder);
        RUN(stockPlugin, *builder);
    }
    RUN(deadChild, *builder);
    builder.reset();
    CHECK(livePlugins == 0);
}

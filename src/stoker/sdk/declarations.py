"""The building classes' calls that cannot be read off the Python API, as C++ declares them.

A line is one of these. `Tensors`, `Bytes` and the like stand for a pointer and a length.

    Type name(parameters) [const]                 calls the Python method of that name, in snake case
    Type name(parameters) [const] = member        calls that method or adapter, or reads or writes that property
    Type Name = member                            getName and setName
    ... { body }                                  is C++, and stays as it is
"""

DECLARATIONS = {
    "ITensor": """
        Text Name = name
        Dims Dimensions = shape
        DataType Type = dtype
        uint32_t AllowedFormats = allowed_formats
        TensorLocation Location = location
        bool BroadcastAcrossBatch = broadcast_across_batch
        bool setDynamicRange(float min, float max)
        bool dynamicRangeIsSet() const = has_range
        float getDynamicRange() const = range_max
        float getDynamicRangeMin() const = range_min
        float getDynamicRangeMax() const = range_max
        void resetDynamicRange()
        void setDimensionName(int32_t index, Text name)
        Text getDimensionName(int32_t index) const
        bool isNetworkInput() const
        bool isNetworkOutput() const
        bool isShapeTensor() const
        bool isExecutionTensor() const
    """,
    "ILayer": """
        Text Name = name
        Text Metadata = metadata
        DataType Precision = precision
        LayerType getType() const = layer_type
        int32_t getNbInputs() const = num_inputs
        int32_t getNbOutputs() const = num_outputs
        ITensor* getInput(int32_t index) const
        ITensor* getOutput(int32_t index) const
        void setInput(int32_t index, ITensor& tensor)
        bool precisionIsSet() const
        void resetPrecision()
        void setOutputType(int32_t index, DataType type)
        DataType getOutputType(int32_t index) const
        bool outputTypeIsSet(int32_t index) const
        void resetOutputType(int32_t index)
    """,
    "IMatrixMultiplyLayer": """
        void setOperation(int32_t index, MatrixOperation op) = set_operation_at
        MatrixOperation getOperation(int32_t index) const = operation_at
    """,
    "IResizeLayer": """
        bool AlignCorners = align_corners
        void setScales(Floats scales) = scales
        Value stokerScales() const = scale_array
        int32_t getScales(int32_t room, float *scales) const { return stokerScales().copyTo(scales, room); }
    """,
    "IFillLayer": """
        double Alpha = alpha
        double Beta = beta
        int64_t AlphaInt64 = alpha
        int64_t BetaInt64 = beta
        bool isAlphaBetaInt64() const = is_alpha_beta_int64
    """,
    "IRNNv2Layer": """
        int32_t getLayerCount() const = num_layers
        int32_t getHiddenSize() const = hidden_size
        int32_t getMaxSeqLength() const = max_seq_length
        int32_t getDataLength() const = data_length
        RNNOperation getOperation() const = op
        ITensor& HiddenState = hidden_state
        ITensor& CellState = cell_state
        ITensor& SequenceLengths = seq_lengths
        void setWeightsForGate(int32_t layer, RNNGateType gate, bool isW, Weights weights)
        void setBiasForGate(int32_t layer, RNNGateType gate, bool isW, Weights bias)
        Weights getWeightsForGate(int32_t layer, RNNGateType gate, bool isW) const
        Weights getBiasForGate(int32_t layer, RNNGateType gate, bool isW) const
    """,
    "IPluginV2Layer": "IPluginV2& getPlugin() = plugin",
    "IPluginV3Layer": "IPluginV3& getPlugin() = plugin",
    "ILoopBoundaryLayer": "ILoop* getLoop() const = loop",
    "IIfConditionalBoundaryLayer": "IIfConditional* getConditional() const = conditional",
    "IAttentionBoundaryLayer": "IAttention* getAttention() const = attention",
    "ILoop": "Text Name = name",
    "IIfConditional": """
        Text Name = name
        IConditionLayer* setCondition(ITensor& condition)
        IIfConditionalInputLayer* addInput(ITensor& input)
        IIfConditionalOutputLayer* addOutput(ITensor& ifTrue, ITensor& ifFalse)
    """,
    "IAttention": """
        Text Name = name
        bool Decomposable = decomposable
        ITensor& Mask = mask
        ITensor& NormalizationQuantizeScale = normalization_quantize_scale
        int32_t getNbInputs() const = num_inputs
        int32_t getNbOutputs() const = num_outputs
        ITensor* getInput(int32_t index) const
        ITensor* getOutput(int32_t index) const
        bool setInput(int32_t index, ITensor& tensor)
    """,
    "INetworkDefinition": """
        void destroy() { delete this; }
        Text Name = name
        IBuilder& getBuilder() const = builder
        uint32_t getFlags() const = flags
        bool getFlag(NetworkDefinitionCreationFlag flag) const
        bool hasImplicitBatchDimension() const
        bool hasExplicitPrecision() const
        int32_t getNbInputs() const = num_inputs
        int32_t getNbOutputs() const = num_outputs
        int32_t getNbLayers() const = num_layers
        ITensor* getInput(int32_t index) const
        ITensor* getOutput(int32_t index) const
        ILayer* getLayer(int32_t index) const
        void markOutput(ITensor& tensor)
        void unmarkOutput(ITensor& tensor)
        bool markOutputForShapes(ITensor& tensor)
        bool unmarkOutputForShapes(ITensor& tensor)
        void removeTensor(ITensor& tensor)
        bool setWeightsName(Weights weights, Text name)
        bool markDebug(ITensor& tensor)
        bool unmarkDebug(ITensor& tensor)
        bool isDebugTensor(ITensor const& tensor) const
        bool markUnfusedTensorsAsDebugTensors()
        bool markWeightsRefittable(Text name)
        bool unmarkWeightsRefittable(Text name)
        bool areWeightsMarkedRefittable(Text name) const
        ITensor* addInput(Text name, DataType type, Dims dims)
        IPluginV3Layer* addPluginV3(Tensors inputs, Tensors shapeInputs, IPluginV3& plugin) = add_program_plugin
        IPluginV2Layer* stokerAdd(Tensors inputs, Tensors shapeInputs, IPluginV2& plugin) = add_program_plugin
        IPluginV2Layer *addPluginV2(ITensor *const *inputs, int32_t count, IPluginV2 &plugin) \
            { return stokerAdd(inputs, count, nullptr, 0, plugin); }
        IMatrixMultiplyLayer *addMatrixMultiply(ITensor &a, bool transposesA, ITensor &b, bool transposesB) \
            { return addMatrixMultiply(a, MatrixOperation(transposesA), b, MatrixOperation(transposesB)); }
        Value stokerParser(ILogger& logger) = create_parser
    """,
    "IOptimizationProfile": """
        bool setDimensions(Text input, OptProfileSelector bound, Dims dims)
        Dims getDimensions(Text input, OptProfileSelector bound) const
        bool setShapeValues(Text input, OptProfileSelector bound, Int32s values)
        bool setShapeValuesV2(Text input, OptProfileSelector bound, Int64s values) = set_shape_values
        int32_t getNbShapeValues(Text input) const
        int32_t const* getShapeValues(Text input, OptProfileSelector bound) const
        int64_t const* getShapeValuesV2(Text input, OptProfileSelector bound) const
        float ExtraMemoryTarget = extra_memory_target
        bool isValid() const
    """,
    "ITimingCache": """
        IHostMemory* serialize() const
        bool combine(ITimingCache const& other, bool ignoreMismatch)
        bool reset()
    """,
    "IBuilderConfig": """
        void destroy() { delete this; }
        void reset()
        uint32_t Flags = flags
        void setFlag(BuilderFlag flag)
        void clearFlag(BuilderFlag flag)
        bool getFlag(BuilderFlag flag) const
        size_t MaxWorkspaceSize = max_workspace_size
        void setMemoryPoolLimit(MemoryPoolType pool, size_t bytes)
        size_t getMemoryPoolLimit(MemoryPoolType pool) const
        int32_t BuilderOptimizationLevel = builder_optimization_level
        ProfilingVerbosity ProfilingVerbosity = profiling_verbosity
        IProgressMonitor* ProgressMonitor = progress_monitor
        Value stokerAdd(IOptimizationProfile const* profile) = add_valid_profile
        int32_t addOptimizationProfile(IOptimizationProfile const *profile) \
            { auto index = stokerAdd(profile); return index.kind ? static_cast<int32_t>(index.integer) : -1; }
        int32_t getNbOptimizationProfiles() const = num_optimization_profiles
        IInt8Calibrator* Int8Calibrator = int8_calibrator
        bool setCalibrationProfile(IOptimizationProfile const* profile)
        IOptimizationProfile const* getCalibrationProfile()
        ITimingCache* createTimingCache(Bytes serialized) const
        bool setTimingCache(ITimingCache const& cache, bool ignoreMismatch)
        ITimingCache const* getTimingCache() const
        bool setTacticSources(uint32_t sources)
        uint32_t getTacticSources() const
        int32_t MaxAuxStreams = max_aux_streams
        int32_t DLACore = DLA_core
        DeviceType DefaultDeviceType = default_device_type
        void setDeviceType(ILayer const* layer, DeviceType device)
        DeviceType getDeviceType(ILayer const* layer) const
        bool isDeviceTypeSet(ILayer const* layer) const
        void resetDeviceType(ILayer const* layer)
        bool canRunOnDLA(ILayer const* layer) const = can_run_on_DLA
        void setPreviewFeature(PreviewFeature feature, bool isEnabled)
        bool getPreviewFeature(PreviewFeature feature) const
        uint32_t QuantizationFlags = quantization_flags
        void setQuantizationFlag(QuantizationFlag flag)
        void clearQuantizationFlag(QuantizationFlag flag)
        bool getQuantizationFlag(QuantizationFlag flag) const
        void setPluginsToSerialize(Texts paths) = plugins_to_serialize
        int32_t getNbPluginsToSerialize() const = plugin_to_serialize_count
        Text getPluginToSerialize(int32_t index) const = plugin_to_serialize_at
        EngineCapability EngineCapability = engine_capability
        HardwareCompatibilityLevel HardwareCompatibilityLevel = hardware_compatibility_level
        RuntimePlatform RuntimePlatform = runtime_platform
        TilingOptimizationLevel TilingOptimizationLevel = tiling_optimization_level
        int64_t L2LimitForTiling = l2_limit_for_tiling
        int32_t AvgTimingIterations = avg_timing_iterations
        int32_t MinTimingIterations = min_timing_iterations
        int32_t MaxNbTactics = max_num_tactics
        STOKER_IDLE(void, ProfileStream, cudaStream_t, nullptr)
    """,
    "IBuilder": """
        void destroy() { delete this; }
        void reset()
        INetworkDefinition* createNetworkV2(uint32_t flags) = create_network
        INetworkDefinition* createNetwork()
        IBuilderConfig* createBuilderConfig()
        IOptimizationProfile* createOptimizationProfile()
        IHostMemory* buildSerializedNetwork(INetworkDefinition& network, IBuilderConfig& config) = build_plan
        bool buildSerializedNetworkToStream(INetworkDefinition &network, IBuilderConfig &config, IStreamWriter &to) \
            { return stoker::writeOut(buildSerializedNetwork(network, config), to); }
        ICudaEngine *buildEngineWithConfig(INetworkDefinition &network, IBuilderConfig &config) \
            { return stoker::engineOf(buildSerializedNetwork(network, config), *this); }
        IHostMemory* stokerBuild(INetworkDefinition& network) = build_cuda_plan
        ICudaEngine *buildCudaEngine(INetworkDefinition &net) { return stoker::engineOf(stokerBuild(net), *this); }
        bool isNetworkSupported(INetworkDefinition const& network, IBuilderConfig const& config) const
        IPluginRegistry &getPluginRegistry() { return *::getPluginRegistry(); }
        bool platformHasFastFp16() const
        bool platformHasFastInt8() const
        bool platformHasTf32() const
        int32_t getNbDLACores() const = num_DLA_cores
        int32_t getMaxDLABatchSize() const = max_DLA_batch_size
        int32_t MaxThreads = max_threads
        int32_t MaxBatchSize = max_batch_size
        size_t MaxWorkspaceSize = max_workspace_size
        bool Fp16Mode = fp16_mode
        bool Half2Mode = fp16_mode
        bool Int8Mode = int8_mode
        IInt8Calibrator* Int8Calibrator = int8_calibrator
        bool StrictTypeConstraints = strict_type_constraints
        bool Refittable = refittable
        bool DebugSync = debug_sync
        int32_t MinFindIterations = min_find_iterations
        int32_t AverageFindIterations = average_find_iterations
        int32_t DLACore = own_config.DLA_core
        DeviceType DefaultDeviceType = own_config.default_device_type
        void setDeviceType(ILayer* layer, DeviceType device) = own_config.set_device_type
        bool canRunOnDLA(ILayer const* layer) const = own_config.can_run_on_DLA
        void allowGPUFallback(bool isAllowed) = allow_gpu_fallback
        STOKER_IDLE(void, GpuAllocator, IGpuAllocator *, nullptr)
    """,
    "IParserError": """
        ErrorCode code() const
        Text desc() const
        Text file() const
        int32_t line() const
        Text func() const
        int32_t node() const
        Text nodeName() const
        Text nodeOperator() const
        int32_t localFunctionStackSize() const
        char const *const *localFunctionStack() const { return nullptr; }
    """,
    "IParser": """
        void destroy() { delete this; }
        bool parse(Bytes model)
        bool parse(Bytes model, Text path)
        bool parseWithWeightDescriptors(Bytes model)
        bool stokerParse(Text path) = parse_from_file
        bool parseFromFile(char const *path, int) { return stokerParse(path); }
        bool loadModelProto(Bytes model)
        bool loadModelProto(Bytes model, Text path)
        bool parseModelProto()
        int32_t getNbErrors() const = num_errors
        IParserError const* getError(int32_t index) const
        void clearErrors()
        uint32_t Flags = flags
        void setFlag(OnnxParserFlag flag)
        void clearFlag(OnnxParserFlag flag)
        bool getFlag(OnnxParserFlag flag) const
        ITensor const* getLayerOutputTensor(Text layer, int64_t index)
        char const *const *getUsedVCPluginLibraries(int64_t &count) const { return count = 0, nullptr; }
        bool supportsOperator(Text name) const
        bool supportsModelV2(Bytes model)
        bool supportsModelV2(Bytes model, Text path)
        int64_t getNbSubgraphs() = num_subgraphs
        bool isSubgraphSupported(int64_t index)
        Value stokerNodes(int64_t index) = subgraph_array
        int64_t *getSubgraphNodes(int64_t index, int64_t &count) \
            { auto nodes = stokerNodes(index); return count = nodes.integer, nodes.address<int64_t>(); }
        bool supportsModel(void const *model, size_t size, SubGraphCollection_t &found, char const *path = nullptr) { \
            bool isSupported = supportsModelV2(model, size, path); \
            for (int64_t index = 0, count = 0; index < getNbSubgraphs(); index++) { \
                int64_t *nodes = getSubgraphNodes(index, count); \
                found.emplace_back(std::vector<size_t>(nodes, nodes + count), isSubgraphSupported(index)); } \
            return isSupported; }
    """,
}

# C++ names of layers' settings that are not the Python name in camel case. A key may name the class too.
SETTING_NAMES = {
    "kernel": "KernelWeights",
    "bias": "BiasWeights",
    "op": "Operation",
    "norm_op": "NormalizationOperation",
    "reshape_dims": "ReshapeDimensions",
    "keep_dims": "KeepDimensions",
    "num_elementwise_dims": "NbElementWiseDims",
    "topk_box_limit": "TopKBoxLimit",
    "shape": "Dimensions",
    "ISliceLayer.shape": "Size",
    "IResizeLayer.shape": "OutputDimensions",
    "IPoolingLayer.type": "PoolingType",
    "IActivationLayer.type": "ActivationType",
    "IReduceLayer.axes": "ReduceAxes",
    "ITopKLayer.axes": "ReduceAxes",
    "IGatherLayer.axis": "GatherAxis",
    "ITripLimitLayer.kind": "TripLimit",
    "ILoopOutputLayer.kind": "LoopOutput",
}

# The integer settings that are not int32_t. Counts grew to 64 bits in release 10.
INTEGER_TYPES = {"axes": "uint32_t"} | dict.fromkeys(("num_output_maps", "num_groups", "window_size"), "Extent")

# The setters that return whether they succeeded.
CHECKED = ("Equation", "SampleMode", "MaxThreads", "ExtraMemoryTarget", "TilingOptimizationLevel", "L2LimitForTiling")

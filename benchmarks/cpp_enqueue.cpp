// Prints the host's time for stoker_enqueue and for enqueueV3, in microseconds. cpp_enqueue.py compiles and runs it.
#include <NvInfer.h>
#include <cuda_runtime_api.h>
#include <stoker.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

struct : nvinfer1::ILogger {
    void log(Severity, char const *message) noexcept override { fprintf(stderr, "%s\n", message); }
} logger;

// Few enough calls that a GPU's queue does not fill.
template <typename Call>
double microseconds(Call call, cudaStream_t stream) {
    int const calls = 100;
    auto start = std::chrono::steady_clock::now();
    for (int at = 0; at < calls; at++)
        if (!call()) exit(1);
    std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    cudaStreamSynchronize(stream);
    return elapsed.count() / calls;
}

int main(int, char **words) {
    std::ifstream file(words[1], std::ios::binary);
    std::string plan{std::istreambuf_iterator<char>(file), {}};
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    nvinfer1::ICudaEngine *engine =
        nvinfer1::createInferRuntime(logger)->deserializeCudaEngine(plan.data(), plan.size());
    nvinfer1::IExecutionContext *context = engine->createExecutionContext();
    stoker_engine *plainEngine = stoker_load_from_memory(plan.data(), plan.size(), STOKER_AUTO, 0);
    stoker_context *plain = stoker_create_context(plainEngine);
    for (int tensor = 0; tensor < stoker_tensor_count(plainEngine); tensor++) {
        auto bytes = static_cast<size_t>(stoker_get_bytes(plain, tensor));
        void *address = nullptr;
        if (cudaMalloc(&address, bytes) || cudaMemset(address, 0, bytes)) return 1;
        stoker_set_address(plain, tensor, address, bytes);
        context->setTensorAddress(stoker_tensor_at(plainEngine, tensor)->name, address);
    }
    std::vector<double> times[2];
    for (int round = 0; round < 201; round++) {
        times[0].push_back(microseconds([&] { return !stoker_enqueue(plain, stream); }, stream));
        times[1].push_back(microseconds([&] { return context->enqueueV3(stream); }, stream));
    }
    for (auto &each : times) std::sort(each.begin(), each.end()), printf("%.3f\n", each[each.size() / 2]);
}

// Part of building.cpp: answers to what the build asks of the program. sdk/callbacks.py is the other end.
#pragma once

#include <list>

#include "plugins.h"

namespace stoker {

class Callbacks {
   public:
    explicit Callbacks(Caller caller) : mCaller(caller) {}

    // The first argument is the address of the program's object, or the number of a plugin. Gives the result's JSON.
    std::string answer(Incoming &request, Outgoing &reply, IErrorRecorder *recorder) {
        std::string const &call = request.json["call"].text;
        Json const &arguments = request.json["arguments"], &first = arguments.at(1), &second = arguments.at(2);
        void *address = reinterpret_cast<void *>(arguments.at(0).number);
        auto *monitor = static_cast<IProgressMonitor *>(address);
        if (call == "log") {
            auto severity = static_cast<Severity>(first.number);
            static_cast<ILogger *>(address)->log(severity, second.text.c_str());
            if (recorder && severity <= Severity::kERROR)
                recorder->reportError(ErrorCode::kINVALID_ARGUMENT, second.text.c_str());
        } else if (call == "phase_start") {
            monitor->phaseStart(first.text.c_str(), second ? second.text.c_str() : nullptr,
                                static_cast<int32_t>(arguments.at(3).number));
        } else if (call == "phase_finish") {
            monitor->phaseFinish(first.text.c_str());
        } else if (call == "step_complete") {
            return number(monitor->stepComplete(first.text.c_str(), static_cast<int32_t>(second.number)));
        } else if (call == "memory") {
            return reply.refer(address, static_cast<uint64_t>(first.number));
        } else if (call == "creators") {
            return listCreators(reply);
        } else if (call == "create_plugin") {
            mFields.emplace_back(); // A plugin may keep pointers into them.
            for (Json const &field : second.items)
                mFields.back().all.push_back(
                    {field.at(0).text, static_cast<PluginFieldType>(field.at(1).number), request.bytes(field.at(2))});
            return hold(createPlugin(static_cast<IPluginCreatorInterface *>(address), first.text.c_str(),
                                     mFields.back(), mCaller),
                        reply);
        } else if (!call.compare(0, 7, "plugin_")) {
            HeldPlugin &plugin = *mPlugins.at(arguments.at(0).number);
            return call == "plugin_types"      ? plugin.types(first)
                   : call == "plugin_shapes"   ? plugin.shapes(first, static_cast<int32_t>(second.number))
                   : call == "plugin_supports" ? plugin.supports(static_cast<int32_t>(first.number), second)
                                               : plugin.finish(first, reply);
        } else {
            return calibrate(*static_cast<IInt8Calibrator *>(address), request, reply);
        }
        return "null";
    }

    // Keeps a plugin until the session ends, and describes it.
    std::string hold(std::unique_ptr<HeldPlugin> plugin, Outgoing &message) {
        mPlugins.push_back(std::move(plugin));
        return mPlugins.back()->described(static_cast<int64_t>(mPlugins.size()) - 1, message);
    }

   private:
    static std::string calibrate(IInt8Calibrator &calibrator, Incoming &request, Outgoing &reply) {
        std::string const &call = request.json["call"].text;
        Json const &given = request.json["arguments"].at(1);
        if (call == "get_batch_size") return number(calibrator.getBatchSize());
        if (call == "get_algorithm") return number(static_cast<int32_t>(calibrator.getAlgorithm()));
        if (call == "get_quantile") return real(static_cast<IInt8LegacyCalibrator &>(calibrator).getQuantile());
        if (call == "read_calibration_cache") {
            size_t length = 0;
            void const *cache = calibrator.readCalibrationCache(length);
            return cache ? reply.refer(cache, length) : "null";
        }
        if (call == "write_calibration_cache")
            return calibrator.writeCalibrationCache(request.bytes(given).data(), request.bytes(given).size()), "null";
        // What is left is "get_batch", with the name and the size of each input.
        std::vector<char const *> names;
        for (Json const &input : given.items) names.push_back(input.at(0).text.c_str());
        std::vector<void *> addresses(names.size());
        if (!calibrator.getBatch(addresses.data(), names.data(), static_cast<int32_t>(names.size()))) return "null";
        return listOf(static_cast<int64_t>(names.size()), [&](int64_t at) {
            if (!addresses[at]) refuse("the calibrator's getBatch() gave no address for '%s'.", names[at]);
            std::string bytes(given.at(at).at(1).number, '\0');
            check(!core_fetch(&bytes[0], addresses[at], bytes.size()));
            return reply.keep(std::move(bytes));
        });
    }

    Caller mCaller;
    std::list<Fields> mFields;
    std::vector<std::unique_ptr<HeldPlugin>> mPlugins;
};

} // namespace stoker

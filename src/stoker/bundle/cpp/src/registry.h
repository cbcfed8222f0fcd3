// Part of running.cpp: the process's one registry of plugin creators.
#include <dlfcn.h>

#include <atomic>

#include "support.h"

namespace stoker {
namespace {

std::atomic<ILogger *> latestLogger{nullptr};

class Registry final : public IPluginRegistry, public ILoggerFinder {
   public:
    bool registerCreator(IPluginCreatorInterface &creator, char const *pluginNamespace) noexcept override {
        Lock lock(mLock);
        Entry entry{&creator, "", "", orEmpty(pluginNamespace), nullptr};
        if (IPluginCreator *v2 = asV2(&creator)) {
            entry.name = orEmpty(v2->getPluginName()), entry.version = orEmpty(v2->getPluginVersion());
            v2->setPluginNamespace(orEmpty(pluginNamespace));
        } else {
            auto &v3 = static_cast<IPluginCreatorV3One &>(creator);
            entry.name = orEmpty(v3.getPluginName()), entry.version = orEmpty(v3.getPluginVersion());
            if (entry.space.empty()) entry.space = orEmpty(v3.getPluginNamespace());
        }
        // REGISTER_TENSORRT_PLUGIN often stands in a header, so that every file which includes it registers a creator.
        bool isFirst = !getCreator(entry.name.c_str(), entry.version.c_str(), entry.space.c_str());
        if (isFirst) mEntries.push_back(entry), list();
        return isFirst;
    }

    bool deregisterCreator(IPluginCreatorInterface const &creator) noexcept override {
        return remove([&](Entry const &entry) { return entry.creator == &creator; });
    }

    IPluginCreatorInterface *getCreator(char const *name, char const *version, char const *space) noexcept override {
        Lock lock(mLock);
        for (Entry const &entry : mEntries)
            if (entry.name == orEmpty(name) && entry.version == orEmpty(version) && entry.space == orEmpty(space))
                return entry.creator;
        return nullptr;
    }

    IPluginCreator *getPluginCreator(char const *name, char const *version, char const *space) noexcept override {
        return asV2(getCreator(name, version, space));
    }

    IPluginCreatorInterface *const *getAllCreators(int32_t *count) const noexcept override {
        if (count) *count = static_cast<int32_t>(mAll.size());
        return mAll.data();
    }

    IPluginCreator *const *getPluginCreatorList(int32_t *count) const noexcept override {
        if (count) *count = static_cast<int32_t>(mV2.size());
        return mV2.data();
    }

    // Its creators register themselves as it loads, or else it lists them. It stays loaded, since engines may use it.
    PluginLibraryHandle loadLibrary(char const *path) noexcept override {
        return attempt(*this, "IPluginRegistry::loadLibrary", PluginLibraryHandle{}, [&] {
            void *library = dlopen(orEmpty(path), RTLD_NOW);
            if (!library) refuse("%s. A plugin library must be compiled against Stoker's headers.", dlerror());
            if (auto set = reinterpret_cast<void (*)(ILoggerFinder *)>(dlsym(library, "setLoggerFinder"))) set(this);
            void *lister = dlsym(library, "getCreators");
            if (!lister) lister = dlsym(library, "getPluginCreators");
            int32_t count = 0;
            auto creators =
                lister ? reinterpret_cast<IPluginCreatorInterface *const *(*)(int32_t &)>(lister)(count) : nullptr;
            Lock lock(mLock);
            for (int32_t at = 0; at < count; at++) {
                std::string space = asV2(creators[at]) ? orEmpty(asV2(creators[at])->getPluginNamespace()) : "";
                mSpaces.emplace_back(new std::string(space)); // A creator may keep the pointer.
                if (registerCreator(*creators[at], mSpaces.back()->c_str())) mEntries.back().library = library;
            }
            return library;
        });
    }

    void deregisterLibrary(PluginLibraryHandle library) noexcept override {
        remove([&](Entry const &entry) { return library && entry.library == library; });
    }

    IPluginResource *acquirePluginResource(char const *key, IPluginResource *resource) noexcept override {
        Lock lock(mLock);
        for (Resource &held : mResources)
            if (held.key == orEmpty(key)) return held.users++, held.copy;
        IPluginResource *copy = resource ? resource->clone() : nullptr;
        if (copy) mResources.push_back({orEmpty(key), copy, 1});
        return copy;
    }

    int32_t releasePluginResource(char const *key) noexcept override {
        Lock lock(mLock);
        for (auto held = mResources.begin(); held != mResources.end(); ++held) {
            if (held->key != orEmpty(key)) continue;
            if (--held->users) return 0;
            std::unique_ptr<IPluginResource> copy(held->copy);
            mResources.erase(held);
            return copy->release();
        }
        return -1;
    }

    ILogger *findLogger() override { return latestLogger; }

   private:
    using Lock = std::lock_guard<std::recursive_mutex>;
    struct Entry {
        IPluginCreatorInterface *creator;
        std::string name, version, space;
        void *library;
    };
    struct Resource {
        std::string key;
        IPluginResource *copy;
        int users;
    };

    template <typename Test>
    bool remove(Test test) {
        Lock lock(mLock);
        size_t count = mEntries.size();
        // The creators are not asked anything: at the program's end, some are gone.
        for (size_t at = count; at--;) {
            if (!test(mEntries[at])) continue;
            mV2.erase(std::remove(mV2.begin(), mV2.end(), mAll[at]), mV2.end());
            mAll.erase(mAll.begin() + at), mEntries.erase(mEntries.begin() + at);
        }
        return mEntries.size() < count;
    }

    void list() {
        mAll.push_back(mEntries.back().creator);
        if (IPluginCreator *v2 = asV2(mAll.back())) mV2.push_back(v2);
    }

    std::recursive_mutex mLock;
    std::vector<Entry> mEntries;
    std::vector<IPluginCreatorInterface *> mAll;
    std::vector<IPluginCreator *> mV2;
    std::vector<Resource> mResources;
    std::vector<std::unique_ptr<std::string>> mSpaces;
};

} // namespace

void noteLogger(ILogger &logger) { latestLogger = &logger; }

} // namespace stoker

nvinfer1::ILogger *getLogger() noexcept { return stoker::latestLogger; }

// Never destroyed, so that it outlives the static objects that use it.
nvinfer1::IPluginRegistry *getPluginRegistry() noexcept {
    static auto *const registry = new stoker::Registry;
    return registry;
}

extern "C" TENSORRTAPI bool initLibNvInferPlugins(void *logger, char const *) {
    if (logger) stoker::noteLogger(*static_cast<nvinfer1::ILogger *>(logger));
    return true;
}

// Part of building.cpp: the Python process, and messages to and from it. sdk/wire.py is the other end.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "../../cpp/src/support.h"
#include "NvInfer.h"
#include "generated.h"

namespace stoker {

// JSON, in which {"bytes": N} stands for one of the blobs that follow it.
struct Outgoing {
    struct Blob {
        void const *data;
        uint64_t size;
    };

    // The bytes must stay in place until the message is sent.
    std::string refer(void const *data, uint64_t size) {
        blobs.push_back({data, size});
        return "{\"bytes\":" + std::to_string(blobs.size() - 1) + "}";
    }
    std::string keep(std::string bytes) {
        kept.emplace_back(new std::string(std::move(bytes)));
        return refer(kept.back()->data(), kept.back()->size());
    }

    std::vector<Blob> blobs;
    std::vector<std::unique_ptr<std::string>> kept;
};

struct Incoming {
    std::string &bytes(Json const &reference) { return blobs.at(reference["bytes"].number); }

    Json json;
    std::vector<std::string> blobs;
};

template <typename Spell>
std::string listOf(int64_t count, Spell spell) {
    std::string text = "[";
    for (int64_t at = 0; at < count; at++) text += (at ? "," : "") + spell(at);
    return text + "]";
}

inline std::string listOf(std::initializer_list<std::string> items) {
    return listOf(static_cast<int64_t>(items.size()), [&](int64_t at) { return items.begin()[at]; });
}

inline std::string number(int64_t value) { return std::to_string(value); }
inline std::string number(void const *address) { return number(reinterpret_cast<intptr_t>(address)); }

// As its bits, which no locale changes.
inline std::string real(double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return "{\"real\":" + number(bits) + "}";
}

class Child {
   public:
    Child() {
        char const *chosen = getenv("STOKER_PYTHON");
        mPython = chosen && *chosen ? chosen : access(kPython, X_OK) ? "python3" : kPython;
        int sockets[2] = {-1, -1}, lifeline[2] = {-1, -1};
        bool isOpen = !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) && !pipe2(lifeline, O_CLOEXEC);
        int error = isOpen ? spawn(sockets[1], lifeline[0]) : errno;
        mSocket = sockets[0], mLifeline = lifeline[1];
        close(sockets[1]), close(lifeline[0]);
        if (error) mEnd = "Python cannot be started as '" + mPython + "': " + strerror(error) + ". " + kAdvice;
    }

    ~Child() {
        if (getpid() == mParent) end();
        close(mSocket), close(mLifeline);
    }

    bool isAlive() const { return mEnd.empty() && getpid() == mParent; }

    void send(std::string const &json, Outgoing const &message) {
        if (!isAlive()) fail();
        uint64_t count = message.blobs.size() + 1;
        write(&count, sizeof count);
        writeBlob({json.data(), json.size()});
        for (Outgoing::Blob blob : message.blobs) writeBlob(blob);
    }

    Incoming receive() {
        Incoming message;
        uint64_t count = 0;
        read(&count, sizeof count);
        std::string json = readBlob();
        while (--count) message.blobs.push_back(readBlob());
        message.json = Json::parse(json.data(), json.size());
        return message;
    }

   private:
    static constexpr int kSocket = 3, kLifeline = 4, kNoStoker = 3;
    static constexpr char const *kAdvice =
        "Building needs Python with Stoker (pip install stoker). STOKER_PYTHON names the interpreter to use.";

    int spawn(int socket, int lifeline) {
        // The program's folder may hold an "onnx" or a "stoker" of its own, so it leaves the path.
        char const *script =
            "import importlib.util, sys\n"
            "sys.path[:] = filter(None, sys.path)\n"
            "if sys.version_info < (3, 10) or not importlib.util.find_spec('stoker'): sys.exit(3)\n"
            "from stoker.sdk.server import main\n"
            "main(3, 4)\n";
        char const *arguments[] = {mPython.c_str(), "-c", script, nullptr};
        int spare[] = {fcntl(socket, F_DUPFD_CLOEXEC, kLifeline + 1), fcntl(lifeline, F_DUPFD_CLOEXEC, kLifeline + 1)};
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, spare[0], kSocket);
        posix_spawn_file_actions_adddup2(&actions, spare[1], kLifeline);
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
        int error = posix_spawnp(&mProcess, arguments[0], &actions, nullptr, const_cast<char **>(arguments), environ);
        posix_spawn_file_actions_destroy(&actions);
        close(spare[0]), close(spare[1]);
        return error;
    }

    // The child leaves when it finds the socket shut.
    void end() {
        if (!mEnd.empty()) return;
        int status = 0;
        shutdown(mSocket, SHUT_RDWR);
        while (waitpid(mProcess, &status, 0) < 0 && errno == EINTR) continue;
        std::string process = "the Python process that builds engines ('" + mPython + "') ";
        if (WIFSIGNALED(status))
            mEnd = process + "died: " + strsignal(WTERMSIG(status)) + "." +
                   (WTERMSIG(status) == SIGKILL ? " The machine may have run out of memory." : "");
        else if (WEXITSTATUS(status) == kNoStoker)
            mEnd = "Stoker is not installed for '" + mPython + "'. " + kAdvice;
        else
            mEnd = process + "ended with status " + std::to_string(WEXITSTATUS(status)) + ". " + kAdvice;
    }

    [[noreturn]] void fail() {
        if (getpid() != mParent) refuse("a builder cannot be used after fork. Create another.");
        end();
        throw Failure{ErrorCode::kINTERNAL_ERROR, mEnd};
    }

    void write(void const *data, uint64_t size) {
        for (uint64_t done = 0; done < size;) {
            ssize_t count = ::send(mSocket, static_cast<char const *>(data) + done, size - done, MSG_NOSIGNAL);
            if (count < 0 && errno == EFAULT) {
                end();
                mEnd =
                    "weights or a model lie in memory that cannot be read. They must be in host memory, of the "
                    "size given, until the engine is built.";
            }
            if (count < 0 && errno != EINTR) fail();
            done += static_cast<uint64_t>(std::max<ssize_t>(count, 0));
        }
    }

    void read(void *data, uint64_t size) {
        for (uint64_t done = 0; done < size;) {
            ssize_t count = recv(mSocket, static_cast<char *>(data) + done, size - done, 0);
            if (!count || (count < 0 && errno != EINTR)) fail();
            done += static_cast<uint64_t>(std::max<ssize_t>(count, 0));
        }
    }

    void writeBlob(Outgoing::Blob blob) { write(&blob.size, sizeof blob.size), write(blob.data, blob.size); }

    std::string readBlob() {
        uint64_t size = 0;
        read(&size, sizeof size);
        try {
            std::string bytes(size, '\0');
            return read(&bytes[0], size), bytes;
        } catch (std::bad_alloc const &) {
            end(); // The rest of the message cannot be skipped.
            throw;
        }
    }

    std::string mPython, mEnd; // Why the child is gone.
    pid_t mProcess = 0, mParent = getpid();
    int mSocket = -1, mLifeline = -1; // Nothing is written to the second. If it closes, the child ends at once.
};

} // namespace stoker

// Part of running.cpp: failures, JSON and plugin fields.
#include "support.h"

namespace stoker {

void refuse(char const *format, ...) {
    char reason[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    throw Failure{ErrorCode::kINVALID_ARGUMENT, reason};
}

void check(bool isFine, ErrorCode code) {
    if (!isFine) throw Failure{code, stoker_last_error()};
}

Failure currentFailure() {
    try {
        throw;
    } catch (Failure const &failure) {
        return failure;
    } catch (std::bad_alloc const &) {
        return {ErrorCode::kFAILED_ALLOCATION, "out of memory."};
    } catch (std::exception const &error) {
        return {ErrorCode::kUNSPECIFIED_ERROR, std::string("an exception was thrown: ") + error.what()};
    } catch (...) {
        return {ErrorCode::kUNSPECIFIED_ERROR, "an exception was thrown."};
    }
}

void report(Reporter const &reporter, char const *call, Failure const &failure) noexcept {
    char const *kind = failure.code == ErrorCode::kINVALID_ARGUMENT   ? "API Usage Error"
                       : failure.code == ErrorCode::kFAILED_EXECUTION ? "Execution Error"
                                                                      : "Error";
    char message[4096];
    snprintf(message, sizeof message, "%s: Error Code %d: %s (%s)", call, static_cast<int>(failure.code), kind,
             failure.reason.c_str());
    if (ILogger *logger = reporter.getLogger() ? reporter.getLogger() : ::getLogger())
        logger->log(Severity::kERROR, message);
    else
        fprintf(stderr, "%s\n", message);
    if (reporter.getErrorRecorder()) reporter.getErrorRecorder()->reportError(failure.code, message);
}

namespace {

class JsonReader {
   public:
    JsonReader(char const *text, size_t size) : mAt(text), mEnd(text + size) {}

    void read(Json &value, int depth = 0) {
        char first = token();
        if (depth > kDeepest) broken();
        value.isNull = first == 'n';
        if (first == '"') return readText(value.text);
        if (first != '[' && first != '{') return readWord(value);
        for (char mark = token(); mark != ']' && mark != '}'; mark = token()) {
            mAt -= mark != ',';
            value.items.emplace_back();
            if (first == '{') token(), readText(value.items.back().key), token();
            read(value.items.back(), depth + 1);
        }
    }

   private:
    static constexpr int kDeepest = 200;

    [[noreturn]] static void broken() { refuse("a description is not valid JSON. Build the engine again."); }
    char next() { return mAt < mEnd ? *mAt++ : (broken(), '\0'); }

    char token() {
        char found = next();
        while (found == ' ' || found == '\n') found = next();
        return found;
    }

    void readWord(Json &value) {
        char const *start = mAt - 1;
        while (mAt < mEnd && !strchr(",]} \n", *mAt)) mAt++;
        value.number = *start == 't' ? 1 : strtoll(std::string(start, mAt).c_str(), nullptr, 10);
    }

    uint32_t readHex() {
        char digits[] = {next(), next(), next(), next(), '\0'};
        return static_cast<uint32_t>(strtoul(digits, nullptr, 16));
    }

    void readText(std::string &text) {
        for (char letter = next(); letter != '"'; letter = next()) {
            char escape = letter == '\\' ? next() : '\0';
            char const *letters = "bfnrt", *control = escape ? strchr(letters, escape) : nullptr;
            if (escape != 'u') {
                text += control ? "\b\f\n\r\t"[control - letters] : escape ? escape : letter;
                continue;
            }
            uint32_t code = readHex();
            if (code >> 10 == 0x36) code = (next(), next(), 0x10000 + ((code & 0x3FF) << 10) + (readHex() & 0x3FF));
            // Python spells a byte that is not UTF-8 as a lone low surrogate.
            int trailing = code < 0x80 || code >> 8 == 0xDC ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
            text += static_cast<char>((trailing ? 0xFF80U >> trailing : 0) | code >> 6 * trailing);
            while (trailing--) text += static_cast<char>(0x80 | (code >> 6 * trailing & 0x3F));
        }
    }

    char const *mAt, *mEnd;
};

Json const &nothing() {
    static Json const *const null = new Json;
    return *null;
}

} // namespace

Json Json::parse(char const *text, size_t size) {
    Json value;
    JsonReader(text, size).read(value);
    return value;
}

Json const &Json::operator[](char const *wanted) const {
    for (Json const &item : items)
        if (item.key == wanted) return item;
    return nothing();
}

Json const &Json::at(size_t index) const { return index < items.size() ? items[index] : nothing(); }

Dims64 Json::dims() const {
    if (isNull || items.size() > Dims64::MAX_DIMS) return kInvalidDims;
    Dims64 result{};
    for (Json const &size : items) result.d[result.nbDims++] = size.number;
    return result;
}

std::string quoted(std::string const &text) {
    std::string result = "\"";
    for (char letter : text) {
        char spelling[8] = {letter};
        if (static_cast<uint8_t>(letter) < ' ' || letter == '"' || letter == '\\')
            snprintf(spelling, sizeof spelling, "\\u%04x", letter);
        result += spelling;
    }
    return result + '"';
}

int64_t Fields::bitsOf(PluginFieldType type, Caller caller) {
    using T = PluginFieldType;
    if (type == T::kDIMS) return 8 * (caller.major < 10 ? sizeof(Dims32) : sizeof(Dims64));
    if (type == T::kFLOAT64 || type == T::kINT64) return 64;
    if (type == T::kFLOAT32 || type == T::kINT32) return 32;
    if (type == T::kFLOAT16 || type == T::kBF16 || type == T::kINT16) return 16;
    return type == T::kINT4 || type == T::kFP4 ? 4 : 8;
}

PluginFieldCollection const *Fields::collection(Caller caller) {
    mViews.clear();
    for (Field const &field : all) {
        auto length = static_cast<int32_t>(8 * static_cast<int64_t>(field.bytes.size()) / bitsOf(field.type, caller));
        mViews.emplace_back(field.name.c_str(), field.bytes.c_str(), field.type, length);
    }
    mCollection = {static_cast<int32_t>(mViews.size()), mViews.data()};
    return &mCollection;
}

} // namespace stoker

/* Private to stoker.c: errors, and reading an engine file. runtime/engine_file.py and tables.py define the format. */

#define MESSAGE_BYTES 1024

static __thread char last_error[MESSAGE_BYTES];

const char *stoker_last_error(void) { return last_error; }

__attribute__((format(printf, 2, 3))) static void append(char *message, const char *format, ...) {
    size_t used = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, MESSAGE_BYTES - used, format, arguments);
    va_end(arguments);
}

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, MESSAGE_BYTES, format, arguments);
    va_end(arguments);
    return -1;
}

static void *zeroed(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail("out of memory.");
    return memory;
}

typedef struct {
    const char *data; /* A zero byte follows it. */
    size_t size;
} blob;

/* Reading past the end gives zeros and empty strings, and sets `broken`. */
typedef struct {
    const char *position, *end;
    int broken;
} cursor;

static cursor cursor_over(blob table) {
    cursor result = {table.data, table.data + table.size, 0};
    return result;
}

static int64_t next_integer(cursor *table) {
    int64_t value = 0;
    if (table->broken || table->end - table->position < 8) return table->broken = 1, 0;
    memcpy(&value, table->position, 8);
    table->position += 8;
    return value;
}

/* The length of a list whose items take at least `item_bytes` each. */
static int64_t next_count(cursor *table, int64_t item_bytes) {
    int64_t count = next_integer(table);
    if (count < 0 || count > (table->end - table->position) / item_bytes) return table->broken = 1, 0;
    return count;
}

static blob next_blob(cursor *table) {
    blob result = {"", 0};
    int64_t size = next_count(table, 1), padded = size / 8 * 8 + 8;
    if (table->broken || padded > table->end - table->position || table->position[size])
        return table->broken = 1, result;
    result.data = table->position;
    result.size = (size_t)size;
    table->position += padded;
    return result;
}

enum { FORMAT_VERSION = 1, BLOCK_ROWS = 64, BLOCK_COLUMNS = 512, BLOCK_BYTES = BLOCK_ROWS * BLOCK_COLUMNS * 8 };

typedef struct {
    uint64_t offset, size;
} section;

typedef struct {
    char magic[8];
    uint64_t version, size;
    section header, graph, directory, weights;
} preamble;

typedef struct {
    const char *path;
    int descriptor;
    blob memory; /* The file's bytes, if it has no descriptor. */
    preamble start;
} engine_file;

static int damaged(const engine_file *file, const char *how) {
    return fail("'%s' is damaged: %s. Copy it again, or build it again from the model.", file->path, how);
}

static int read_at(const engine_file *file, void *destination, uint64_t offset, uint64_t size) {
    if (file->descriptor < 0) {
        if (offset > file->memory.size || size > file->memory.size - offset) return damaged(file, "it is cut short");
        return memcpy(destination, file->memory.data + offset, size), 0;
    }
    for (uint64_t done = 0; done < size;) {
        ssize_t count = pread(file->descriptor, (char *)destination + done, size - done, (off_t)(offset + done));
        if (count <= 0) return damaged(file, "it is cut short or unreadable");
        done += (uint64_t)count;
    }
    return 0;
}

static uint32_t crc32_of(const uint32_t *table, uint32_t crc, const void *data, size_t size) {
    crc = ~crc;
    for (size_t at = 0; at < size; at++) crc = table[(crc ^ ((const uint8_t *)data)[at]) & 255] ^ crc >> 8;
    return ~crc;
}

static int verify_checksum(const engine_file *file) {
    uint32_t table[256], crc = 0;
    uint64_t end = file->start.size - 8, stored = 0, *block = (uint64_t *)zeroed(BLOCK_BYTES, 1);
    if (!block) return -1;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
    }
    int failed = read_at(file, &stored, end, 8);
    for (uint64_t offset = 0; offset < end && !failed; offset += BLOCK_BYTES) {
        if (end - offset < BLOCK_BYTES) {
            failed = read_at(file, block, offset, end - offset);
            crc = crc32_of(table, crc, block, end - offset);
            break;
        }
        uint64_t sums[BLOCK_ROWS + BLOCK_COLUMNS] = {0};
        failed = read_at(file, block, offset, BLOCK_BYTES);
        for (int row = 0; row < BLOCK_ROWS; row++)
            for (int column = 0; column < BLOCK_COLUMNS; column++) {
                sums[row] += block[row * BLOCK_COLUMNS + column];
                sums[BLOCK_ROWS + column] += block[row * BLOCK_COLUMNS + column];
            }
        crc = crc32_of(table, crc, sums, sizeof sums);
    }
    free(block);
    return failed ? -1 : stored == crc ? 0 : damaged(file, "its checksum does not match its contents");
}

static int lies_within(section part, uint64_t size) { return part.offset <= size && part.size <= size - part.offset; }

static int open_file(engine_file *file, const char *path) {
    struct stat status;
    const preamble *start = &file->start;
    file->path = path;
    file->descriptor = file->memory.data ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    status.st_size = (off_t)file->memory.size;
    if (!file->memory.data && (file->descriptor < 0 || fstat(file->descriptor, &status)))
        return fail("cannot read '%s': %s.", path, strerror(errno));
    int is_short = read_at(file, &file->start, 0, sizeof file->start);
    if (!memcmp(start->magic, "ptrt", 4) || !memcmp(start->magic, "ftrt", 4))
        return fail("'%s' was made by TensorRT, whose format is closed. Build a Stoker engine from the ONNX model: "
                    "stoker build MODEL -o ENGINE", path);
    if (is_short || memcmp(start->magic, "\x89STOKER\n", 8))
        return fail("'%s' is not a Stoker engine file, or is damaged. Build one: stoker build MODEL -o ENGINE", path);
    if (start->version != FORMAT_VERSION)
        return fail("'%s' is damaged, or has a format that needs a newer runtime.", path);
    if (start->size != (uint64_t)status.st_size) return damaged(file, "it does not have the size that it should");
    if (!lies_within(start->directory, start->size) || !lies_within(start->weights, start->size))
        return damaged(file, "a section runs past its end");
    return verify_checksum(file);
}

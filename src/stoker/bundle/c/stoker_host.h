/* Private to stoker.c: the host's processor and memory, and linking ELF objects as runtime/elf.py does. */

typedef struct {
    const char *name;
    unsigned source, bit, saved_state;
} feature;

#if defined(__x86_64__)
#include <cpuid.h>
#define MACHINE "x86_64"
static const uint8_t jump[8] = {0xFF, 0x25, 2, 0, 0, 0, 0xCC, 0xCC}; /* jmp [rip + 2] */
/* The sources are the registers of CPUID that `has_feature` lists. The system must also save the vector registers. */
static const feature features[] = {{"pni", 0, 0, 0},
                                   {"ssse3", 0, 9, 0},
                                   {"fma", 0, 12, 6},
                                   {"sse4_1", 0, 19, 0},
                                   {"sse4_2", 0, 20, 0},
                                   {"popcnt", 0, 23, 0},
                                   {"avx", 0, 28, 6},
                                   {"f16c", 0, 29, 6},
                                   {"bmi1", 1, 3, 0},
                                   {"avx2", 1, 5, 6},
                                   {"bmi2", 1, 8, 0},
                                   {"avx512f", 1, 16, 0xE6},
                                   {"avx512dq", 1, 17, 0xE6},
                                   {"avx512cd", 1, 28, 0xE6},
                                   {"avx512bw", 1, 30, 0xE6},
                                   {"avx512vl", 1, 31, 0xE6},
                                   {"avx512_vnni", 2, 11, 0xE6},
                                   {"avx_vnni", 3, 4, 6},
                                   {"avx512_bf16", 3, 5, 0xE6}};

static int has_feature(const feature *wanted) {
    unsigned sources[4] = {0}, saved = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &sources[0], &d);
    __get_cpuid_count(7, 0, &a, &sources[1], &sources[2], &d);
    __get_cpuid_count(7, 1, &sources[3], &b, &c, &d);
    if (sources[0] >> 27 & 1) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    return (sources[wanted->source] >> wanted->bit & 1) && (saved & wanted->saved_state) == wanted->saved_state;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define MACHINE "aarch64"
static const uint32_t jump[2] = {0x58000050, 0xD61F0200}; /* ldr x16, . + 8; br x16 */
static const feature features[] = {{"asimd", AT_HWCAP, 1, 0},    {"atomics", AT_HWCAP, 8, 0},
                                   {"asimdhp", AT_HWCAP, 10, 0}, {"asimddp", AT_HWCAP, 20, 0},
                                   {"i8mm", AT_HWCAP2, 13, 0},   {"bf16", AT_HWCAP2, 14, 0}};

static int has_feature(const feature *wanted) { return getauxval(wanted->source) >> wanted->bit & 1; }
#else
#error "Stoker runs on x86-64 and aarch64."
#endif

static int processor_has(const char *name) {
    for (size_t at = 0; at < sizeof features / sizeof *features; at++)
        if (!strcmp(features[at].name, name)) return has_feature(&features[at]);
    return 0;
}

/* Reads up to two numbers from a file, and returns how many there were. */
static int numbers_in(const char *path, long long *first, long long *second) {
    FILE *file = fopen(path, "re");
    int count = file ? fscanf(file, "%lld %lld", first, second) : 0;
    if (file) fclose(file);
    return count;
}

static int default_threads(void) {
    cpu_set_t allowed;
    long long quota = 0, period = 0, unused,
              count = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    if (numbers_in("/sys/fs/cgroup/cpu.max", &quota, &period) < 2) {
        numbers_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &unused);
        numbers_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &unused);
    }
    return (int)(quota > 0 && period > 0 && quota < count * period ? (quota + period - 1) / period : count);
}

/* Linux may grant more than there is, and kill the process once it is used. */
static int64_t allocate_on_host(int64_t bytes) {
    long long limit = (long long)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), contained = limit, unused;
    if (numbers_in("/sys/fs/cgroup/memory.max", &contained, &unused) < 1)
        numbers_in("/sys/fs/cgroup/memory/memory.limit_in_bytes", &contained, &unused);
    if (contained < limit) limit = contained;
    void *address = bytes > limit
                        ? MAP_FAILED
                        : mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) {
        fail(
            "out of memory: %.1f MiB are needed, and this process may use %.1f MiB in all. Use smaller inputs, or "
            "build "
            "a smaller engine: stoker build MODEL --precision fp16",
            (double)bytes / 1048576, (double)limit / 1048576);
        return 0;
    }
    madvise(address, (size_t)bytes, MADV_HUGEPAGE);
    return (int64_t)(intptr_t)address;
}

typedef struct {
    const char *data;
    const Elf64_Shdr *sections;
    int section_count;
    size_t *placed; /* Each section's offset in the image. */
    const Elf64_Sym *symbols;
    size_t symbol_count;
    const char *names;
} object;

typedef struct {
    char *image;
    size_t size;
    object *objects;
    int64_t object_count;
} library;

enum { STUB_BYTES = 16 };

static intptr_t defined_address(const library *code, const object *owner, const Elf64_Sym *symbol) {
    return (intptr_t)(code->image + owner->placed[symbol->st_shndx] + symbol->st_value);
}

/* 0 if the library does not export the name. The objects' bytes must still be there. */
static intptr_t exported(const library *code, const char *name) {
    for (const object *each = code->objects; each < code->objects + code->object_count; each++)
        for (const Elf64_Sym *symbol = each->symbols; symbol < each->symbols + each->symbol_count; symbol++)
            if (symbol->st_shndx && ELF64_ST_BIND(symbol->st_info) != STB_LOCAL &&
                !strcmp(each->names + symbol->st_name, name))
                return defined_address(code, each, symbol);
    return 0;
}

static intptr_t system_symbol(const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    const char *others[] = {"libm.so.6", "libpthread.so.0"};
    for (int at = 0; at < 2 && !address; at++) {
        void *handle = dlopen(others[at], RTLD_NOW);
        address = handle ? dlsym(handle, name) : NULL;
    }
    return (intptr_t)address;
}

static int relocate(char *place, unsigned type, int64_t target) {
    int64_t here = (int64_t)(intptr_t)place, distance = target - here;
    uint32_t word, pages = (uint32_t)((target >> 12) - (here >> 12)), low = (uint32_t)target & 0xFFF;
    memcpy(&word, place, 4);
    switch (type) {
    case R_X86_64_64:
    case R_AARCH64_ABS64: return memcpy(place, &target, 8), 0;
    case R_X86_64_PC64:
    case R_AARCH64_PREL64: return memcpy(place, &distance, 8), 0;
    case R_X86_64_PC32:
    case R_X86_64_PLT32:
    case R_X86_64_GOTPCREL:
    case R_X86_64_GOTPCRELX:
    case R_X86_64_REX_GOTPCRELX:
    case R_AARCH64_PREL32: word = (uint32_t)distance; break;
    case R_AARCH64_JUMP26:
    case R_AARCH64_CALL26: word |= (uint32_t)(distance >> 2) & 0x3FFFFFF; break;
    case R_AARCH64_ADR_PREL_PG_HI21:
    case R_AARCH64_ADR_GOT_PAGE: word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5; break;
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC: word |= low << 10; break;
    case R_AARCH64_LDST16_ABS_LO12_NC: word |= low >> 1 << 10; break;
    case R_AARCH64_LDST32_ABS_LO12_NC: word |= low >> 2 << 10; break;
    case R_AARCH64_LDST64_ABS_LO12_NC:
    case R_AARCH64_LD64_GOT_LO12_NC: word |= low >> 3 << 10; break;
    case R_AARCH64_LDST128_ABS_LO12_NC: word |= low >> 4 << 10; break;
    default: return fail("the engine's machine code has a relocation of the unknown type %u.", type);
    }
    return memcpy(place, &word, 4), 0;
}

/* `stubs` has room for one stub for each of the object's symbols: a jump, and the address that it jumps to. */
static int link_object(const library *code, const object *owner, char *stubs, intptr_t parallel) {
    for (const Elf64_Shdr *table = owner->sections; table < owner->sections + owner->section_count; table++) {
        if (table->sh_type != SHT_RELA || !(owner->sections[table->sh_info].sh_flags & SHF_ALLOC)) continue;
        const Elf64_Rela *first = (const Elf64_Rela *)(const void *)(owner->data + table->sh_offset);
        for (const Elf64_Rela *entry = first; entry < first + table->sh_size / sizeof *first; entry++) {
            const Elf64_Sym *symbol = owner->symbols + ELF64_R_SYM(entry->r_info);
            const char *name = owner->names + symbol->st_name;
            unsigned type = ELF64_R_TYPE(entry->r_info);
            intptr_t target = symbol->st_shndx ? defined_address(code, owner, symbol) : exported(code, name);
            int is_far_call =
                !target && (type == R_X86_64_PLT32 || type == R_AARCH64_JUMP26 || type == R_AARCH64_CALL26);
            int is_through_table = type == R_X86_64_GOTPCREL || type == R_X86_64_GOTPCRELX ||
                                   type == R_X86_64_REX_GOTPCRELX || type == R_AARCH64_ADR_GOT_PAGE ||
                                   type == R_AARCH64_LD64_GOT_LO12_NC;
            if (!target) target = strcmp(name, NAME_PARALLEL) ? system_symbol(name) : parallel;
            if (!target) return fail("the engine needs the function %s, which the C library lacks.", name);
            if (is_far_call || is_through_table) {
                char *stub = stubs + STUB_BYTES * ELF64_R_SYM(entry->r_info);
                memcpy(stub, jump, 8);
                memcpy(stub + 8, &target, 8);
                target = (intptr_t)stub + (is_through_table ? 8 : 0);
            }
            if (relocate(code->image + owner->placed[table->sh_info] + entry->r_offset, type, target + entry->r_addend))
                return -1;
        }
    }
    return 0;
}

static size_t round_up(size_t size, size_t multiple) {
    return multiple ? (size + multiple - 1) / multiple * multiple : size;
}

/* Links the next `count` objects of a table. */
static int link_library(library *code, cursor *table, int64_t count, intptr_t parallel) {
    size_t end = 0, symbols = 1;
    if (!(code->objects = (object *)zeroed((size_t)count, sizeof(object)))) return -1;
    while (code->object_count < count) {
        object *each = &code->objects[code->object_count++];
        blob bytes = next_blob(table);
        const Elf64_Ehdr *header = (const Elf64_Ehdr *)(const void *)(each->data = bytes.data);
        if (bytes.size < sizeof *header) return fail("the engine's machine code is damaged. Build it again.");
        each->sections = (const Elf64_Shdr *)(const void *)(each->data + header->e_shoff);
        each->section_count = header->e_shnum;
        if (!(each->placed = (size_t *)zeroed(header->e_shnum, sizeof(size_t)))) return -1;
        for (int at = 0; at < each->section_count; at++) {
            const Elf64_Shdr *part = &each->sections[at];
            if (part->sh_flags & SHF_ALLOC)
                end = (each->placed[at] = round_up(end, part->sh_addralign)) + part->sh_size;
            if (part->sh_type != SHT_SYMTAB) continue;
            each->symbols = (const Elf64_Sym *)(const void *)(each->data + part->sh_offset);
            each->names = each->data + each->sections[part->sh_link].sh_offset;
            symbols += each->symbol_count = part->sh_size / sizeof(Elf64_Sym);
        }
    }
    end = round_up(end, STUB_BYTES);
    code->size = end + STUB_BYTES * symbols;
    if (!(code->image = (char *)(intptr_t)allocate_on_host((int64_t)code->size))) return -1;
    for (const object *each = code->objects; each < code->objects + count; each++) {
        for (int at = 0; at < each->section_count; at++)
            if (each->sections[at].sh_flags & SHF_ALLOC)
                memcpy(code->image + each->placed[at], each->data + each->sections[at].sh_offset,
                       each->sections[at].sh_size);
        if (link_object(code, each, code->image + end, parallel)) return -1;
        end += STUB_BYTES * each->symbol_count;
    }
    __builtin___clear_cache(code->image, code->image + code->size);
    if (mprotect(code->image, code->size, PROT_READ | PROT_EXEC))
        return fail("the system forbids running generated code: %s.", strerror(errno));
    return 0;
}

static void forget_objects(library *code) {
    while (code->object_count) free(code->objects[--code->object_count].placed);
    free(code->objects);
    code->objects = NULL;
}

/* The one thread pool of the process. Its code comes with the first engine, and is never unloaded. */
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t pool_state;
static intptr_t pool_entry;

static void forget_workers(void) { memset((void *)(intptr_t)pool_state, 0, POOL_BYTES); }

static int load_pool(cursor *table) {
    library code = {NULL, 0, NULL, 0};
    pthread_mutex_lock(&pool_lock);
    if (pool_entry) {
        next_blob(table);
    } else if (!link_library(&code, table, 1, 0) && (pool_state = allocate_on_host(POOL_BYTES))) {
        pool_entry = exported(&code, NAME_PARALLEL);
        pthread_atfork(NULL, NULL, forget_workers);
    }
    forget_objects(&code);
    int failed = pool_entry ? 0 : -1;
    pthread_mutex_unlock(&pool_lock);
    return failed;
}

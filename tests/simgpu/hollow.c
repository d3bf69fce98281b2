// A preloaded library that maps zeros in place of a large model's weights.
// llama.cpp would read the whole file into RAM, though a card that computes nothing needs none of it.
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LARGE (1L << 30)

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    if (protection == PROT_READ && flags & MAP_POPULATE && size >= LARGE) {
        flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        file = -1;
    }
    return (void *)syscall(SYS_mmap, address, size, protection, flags, file, offset);
}

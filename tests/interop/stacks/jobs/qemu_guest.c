// A multiboot guest that fills its memory with a pattern, and then keeps changing a part of it.
#include <stdint.h>

enum { mib_words = 1 << 18, cold_words = 32 * mib_words, hot_words = mib_words };

// Multiboot's header, and a stack, which it does not provide.
__asm__(
    ".text; .balign 4; .long 0x1badb002, 0, -0x1badb002\n"
    ".globl _start; _start: mov $0x400000, %esp; call run");

void run(void) {
    volatile uint32_t* const rounds = (uint32_t*)0x800000;
    volatile uint32_t* const hot = rounds + mib_words;
    volatile uint32_t* const cold = (uint32_t*)0x1000000;
    for (uint32_t i = 0; i < cold_words; ++i) cold[i] = i * 2654435761U;
    // A word that is not the round's number has missed a change. The guest then stops counting.
    for (*rounds = 0;; ++*rounds) {
        for (uint32_t i = 0; i < hot_words; ++i) {
            while (hot[i] != *rounds) __asm__("hlt");
            ++hot[i];
        }
    }
}

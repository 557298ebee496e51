/* The simulated machine. Each of the two libraries holds its own copy. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CARDS 64
#define CUDA_VERSION 13000
#define CARD_MEMORY (80ULL << 30)
#define UNSUPPORTED_TEXT "not supported by cuda-init-guard's simulated GPUs"

static struct { int major, minor; } cards[MAX_CARDS];
static int card_count;

/* Read at load time: the program may clear its environment later. */
__attribute__((constructor)) static void read_cards(void) {
    const char *text = getenv("_CUDA_INIT_GUARD_CARDS");
    int used;
    while (text && card_count < MAX_CARDS &&
           sscanf(text, "%d.%d%n", &cards[card_count].major, &cards[card_count].minor, &used) == 2) {
        card_count++;
        text = text[used] == ',' ? text + used + 1 : NULL;
    }
}

static inline void card_name(int card, char *name, size_t size) {
    snprintf(name, size, "NVIDIA Simulated GPU sm_%d%d", cards[card].major, cards[card].minor);
}

static inline void card_uuid(int card, unsigned char bytes[16]) {
    memcpy(bytes, "\x51\x00\xca\x4d\x00\x00\x40\x00\x80\x00\x00\x00\x00\x00\x00\x00", 16);
    bytes[1] = bytes[15] = (unsigned char)card;
}

static inline void card_uuid_text(int card, char text[41]) {
    unsigned char bytes[16];
    card_uuid(card, bytes);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
}

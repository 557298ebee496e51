/* Reads the list of simulated cards, and names them. */
#define _GNU_SOURCE
#include "cards.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct card cards[MAX_CARDS];
int card_count;
static const char *listed;

/* Read at load time: the program may clear its environment later. */
__attribute__((constructor)) static void read_cards(void) {
    const char *text = listed = strdup(getenv("_CUDA_INIT_GUARD_CARDS") ?: "");
    int used;
    while (text && card_count < MAX_CARDS &&
           sscanf(text, "%d.%d%n", &cards[card_count].major, &cards[card_count].minor, &used) == 2) {
        card_count++;
        text = text[used] == ',' ? text + used + 1 : NULL;
    }
    if (text) listed = ""; /* Part of it was not understood. */
}

const char *simulated_cards(void) { return listed; }

void card_name(int card, char *name, size_t size) {
    snprintf(name, size, "NVIDIA Simulated GPU sm_%d%d", cards[card].major, cards[card].minor);
}

void card_uuid(int card, unsigned char bytes[16]) {
    memcpy(bytes, "\x51\x00\xca\x4d\x00\x00\x40\x00\x80\x00\x00\x00\x00\x00\x00\x00", 16);
    bytes[1] = bytes[15] = (unsigned char)card;
}

void card_uuid_text(int card, char text[41]) {
    unsigned char bytes[16];
    card_uuid(card, bytes);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
}

/* The simulated machine. Each of the two libraries holds its own copy, in cards.c. */
#include <stddef.h>

#define MAX_CARDS 64
#define CUDA_VERSION 13000
#define CARD_MEMORY (80ULL << 30)
#define UNSUPPORTED_TEXT "not supported by cuda-init-guard's simulated GPUs"

#pragma GCC visibility push(hidden)
extern struct card { int major, minor; } cards[MAX_CARDS];
extern int card_count;

void card_name(int card, char *name, size_t size);
void card_uuid(int card, unsigned char bytes[16]);
void card_uuid_text(int card, char text[41]);
#pragma GCC visibility pop

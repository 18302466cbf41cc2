// Does AVX-VNNI's VPDPBUSD and VPDPWSSD for a CPU that lacks it, whenever one traps. The code under test runs as it was compiled.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { XMM = 160, SAVED_PARTS = 512, YMM_HIGH = 576 };  // where XSAVE puts them
static const int REGISTERS[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
static struct sigaction before;

static void read_vector(const char *saved, int number, void *to) {
    memcpy(to, saved + XMM + 16 * number, 16);
    memcpy((char *)to + 16, saved + YMM_HIGH + 16 * number, 16);
}

// The address that the ModRM byte at `*code` names. It moves `*code` past the instruction.
static const void *memory_operand(const uint8_t **code, const greg_t *registers, int high_index, int high_base) {
    int mode = **code >> 6, base = *(*code)++ & 7, has_index = base == 4;
    intptr_t address = 0;
    if (has_index) {
        int sib = *(*code)++, index = (sib >> 3 & 7) | high_index;
        base = sib & 7;
        if (index != 4) address = registers[REGISTERS[index]] << (sib >> 6);
    }
    int has_base = mode || base != 5;
    if (has_base) address += registers[REGISTERS[base | high_base]];
    if (mode == 1) address += (int8_t) * (*code)++;
    if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, *code, 4);
        address += displacement, *code += 4;
    }
    return (const char *)address + (has_base || has_index ? 0 : (intptr_t)*code);
}

static void on_trap(int signal, siginfo_t *info, void *context) {
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *start = (const uint8_t *)machine->gregs[REG_RIP], *code = start + 4;
    // VEX.256.66.0F38.W0 50 and 52. Anything else traps again, and is then fatal.
    if (start[0] != 0xc4 || (start[1] & 0x1f) != 2 || (start[2] & 0x87) != 5 || (start[3] | 2) != 0x52) {
        sigaction(SIGILL, &before, NULL);
        return;
    }
    char *saved = (char *)machine->fpregs;
    if (!(saved[SAVED_PARTS] & 2)) memset(saved + XMM, 0, 256);
    if (!(saved[SAVED_PARTS] & 4)) memset(saved + YMM_HIGH, 0, 256);
    saved[SAVED_PARTS] |= 6;

    int high = ~start[1] >> 5, target = (*code >> 3 & 7) | (high & 4) << 1;
    uint32_t sums[8];
    uint8_t left[32];
    int8_t right[32];
    read_vector(saved, target, sums), read_vector(saved, ~start[2] >> 3 & 15, left);
    if (*code >> 6 == 3) read_vector(saved, (*code++ & 7) | (high & 1) << 3, right);
    else memcpy(right, memory_operand(&code, machine->gregs, (high & 2) << 2, (high & 1) << 3), 32);
    int16_t words[2][16];
    memcpy(words[0], left, 32), memcpy(words[1], right, 32);
    for (int i = 0; start[3] == 0x50 && i < 32; i++) sums[i / 4] += left[i] * right[i];
    for (int i = 0; start[3] == 0x52 && i < 16; i++) sums[i / 2] += words[0][i] * words[1][i];
    memcpy(saved + XMM + 16 * target, sums, 16), memcpy(saved + YMM_HIGH + 16 * target, sums + 4, 16);
    machine->gregs[REG_RIP] = (greg_t)code;
}

void start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, &before); }

void stop(void) { sigaction(SIGILL, &before, NULL); }

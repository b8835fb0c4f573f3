/* What a shared library needs when it is linked with no start-up code. */
#pragma once

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }

/* A stack grows only through its guard page, so clang calls this to touch each page of a frame of %rax bytes. */
__attribute__((naked)) void ___chkstk_ms(void) {
  __asm__("push %rcx; push %rdx; xor %ecx, %ecx\n"
          "1: add $4096, %rcx; cmp %rax, %rcx; cmova %rax, %rcx\n"
          "lea 24(%rsp), %rdx; sub %rcx, %rdx; test %al, (%rdx)\n"
          "cmp %rax, %rcx; jb 1b\n"
          "pop %rdx; pop %rcx; ret");
}
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
